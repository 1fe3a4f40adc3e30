"""Starting from a signed export, when the stream has not delivered.

The checks run in this order, and the first to fail gives the reason:

1. It is signed by a trusted key.         4. It is newer than the rollback floor.
2. It names a team and a time.            5. It is within `max_age_secs`.
3. That is the team that the node knows.  6. For a new node, it lists the node's own client.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

import trio
from msgspec import UNSET

from relay.config.settings import BootstrapSettings, SourceSettings
from relay.config.trusted_keys import read_trusted_keys
from relay.flags.flag import Changes
from relay.flags.names import without_credentials
from relay.flags.selector import Selector
from relay.state.clients import Client, hash_key
from relay.state.freshness import Freshness
from relay.state.node import NodeState
from relay.state.source import Source
from relay.storage import fgs
from relay.storage.export import Export, read_export
from relay.storage.fetch import fetch
from relay.storage.fgs import BadFile
from relay.storage.floor import Floor
from relay.storage.snapshot import file_stem

log = logging.getLogger(__name__)

RETRY_SECS = 5, 10, 20, 40, 60
FLOOR_SECS = 0.5  # How often to see whether the floor has risen.
CLOCK_NOISE_SECS = 0.01  # Between two readings of the same moment on the wall clock.
CLOCK_SKEW_SECS = 300  # As far as a signer's clock may be ahead. Beyond, an age would be a guess.


def floor_path(folder: Path, options: SourceSettings) -> Path:
    return folder / f"floor-{file_stem(options)}.json"


def own_client(
    clients: Iterable[Client], options: SourceSettings, secret: str | None
) -> Client | None:
    """The one that an upstream would take the node for."""
    if secret:
        return next((each for each in clients if hash_key(secret) in each.key_sha256), None)
    certified = options.client_id if options.cert_file else None
    return next((each for each in clients if each.id == certified), None)


def judge(
    export: Export,
    floor: Floor,
    settings: BootstrapSettings,
    options: SourceSettings,
    secret: str | None,
) -> Export:
    """Checks 3 to 6. Returns the node's part of the export, or raises BadFile."""
    own = own_client(export.clients, options, secret)
    lists_clients = bool(export.clients)
    export = export.narrowed(own, Selector.parse(options.selector))
    age = time.time() - export.generated_at
    if floor.team is not UNSET and export.team != floor.team:
        raise BadFile(f"it is for {whose(export.team)}, and this node serves {whose(floor.team)}")
    if export.generated_at < floor.current_at:
        raise BadFile(
            f"it dates from {when(export.generated_at)}, which is not newer than the rollback "
            f"floor, {when(floor.current_at)}"
        )
    if settings.max_age_secs is not None and age > settings.max_age_secs:
        raise BadFile(f"it is {age:.0f} s old, and max_age_secs is {settings.max_age_secs:g}")
    if age < -CLOCK_SKEW_SECS:
        raise BadFile(f"it dates from the future, {when(export.generated_at)}; check both clocks")
    if floor.team is UNSET and lists_clients and own is None:
        raise BadFile("it does not list this node's own client with the hash of its key")
    if not export.flags:
        raise BadFile("it holds no flags for this node's team and selector")
    return export


def whose(team: str | None) -> str:
    return "every team" if team is None else f"team {team!r}"


def when(unix: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix))


class Bootstrap:
    def __init__(
        self,
        state: NodeState,
        source: Source,
        settings: BootstrapSettings,
        options: SourceSettings,
        folder: Path,
        *,
        secret: Callable[[], str | None],
        delivered: Callable[[], bool],
        on_changes: Callable[[Changes], None],
    ) -> None:
        self._state, self._source = state, source
        self._secret, self._delivered, self._on_changes = secret, delivered, on_changes
        self._settings, self._options = settings, options
        self._name = without_credentials(settings.source)
        self._floor_path = floor_path(folder, options)
        self._floor = self._floor_on_disk = Floor.read(self._floor_path)
        self._saving = trio.Lock()

    async def fill(self, on_tried: Callable[[], None]) -> None:
        """Try until the source has flags. `on_tried` is called once start-up need not wait."""
        source, changed, problems = self._source, self._state.store.changed, self._state.problems
        subject = f"Ignoring bootstrap snapshot {self._name}"
        for delay in itertools.chain(RETRY_SECS, itertools.repeat(RETRY_SECS[-1])):
            try:
                await self._attempt(on_tried)
            except BadFile as error:
                if source.freshness:
                    log.warning("%s: %s", subject, error)
                else:
                    problems.report(subject, "bootstrap", str(error), outcome=f"retry in {delay} s")
            on_tried()
            with trio.move_on_after(delay):
                await changed.until(lambda: source.freshness)
            problems.clear(subject)
            if source.freshness:
                return

    async def keep_floor(self) -> NoReturn:
        while True:
            await trio.sleep(FLOOR_SECS)
            await self.save()

    async def save(self) -> None:
        if self._delivered():
            self._floor = self._raised_floor()
        async with self._saving:
            if (floor := self._floor) == self._floor_on_disk:
                return
            try:
                await trio.to_thread.run_sync(floor.write, self._floor_path)
            except OSError as error:
                message = f"cannot write {self._floor_path}: {error.strerror}"
                self._state.problems.report("rollback floor", "disk", message)
            else:
                self._floor_on_disk = floor
                self._state.problems.clear("rollback floor")

    async def _attempt(self, on_tried: Callable[[], None]) -> None:
        source, settings = self._source, self._settings
        if await self._stream_delivers(on_tried):
            return
        data = await fetch(settings.source, settings.ca_file)
        export = await read_export(data, read_trusted_keys(settings.trusted_keys))
        if await self._stream_delivers(on_tried):
            return

        floor = self._raised_floor()
        if source.freshness:  # With nothing to serve, the file that set the floor is no rollback.
            floor = Floor(current_at=floor.current_at + CLOCK_NOISE_SECS, team=floor.team)
        export = judge(export, floor, settings, self._options, self._secret())
        age = abs(time.time() - export.generated_at)
        freshness = Freshness.aged("bootstrap", age, trio.current_time())
        self._on_changes(export.contents().fill(self._state.store, source, freshness))
        log.info("bootstrapped %d flags, %.0f s old, from %s", len(export.flags), age, self._name)
        team = export.team if export.clients else floor.team
        self._floor = Floor(current_at=export.generated_at, team=team)
        await self.save()

    async def _stream_delivers(self, on_tried: Callable[[], None]) -> bool:
        """A snapshot that is on its way is never overwritten, so see how it ends."""
        while self._source.connected_to and not self._delivered():
            on_tried()
            await self._state.store.changed.wait()
        return self._delivered()

    def _raised_floor(self) -> Floor:
        """The floor, with what the source holds now."""
        source, floor = self._source, self._floor
        if source.freshness is None:
            return floor
        now = time.time()
        held = now - (trio.current_time() - fgs.known_current_at(source.freshness))
        from_a_wrong_clock = floor.current_at > now + CLOCK_SKEW_SECS and self._delivered()
        rises = held > floor.current_at + CLOCK_NOISE_SECS or from_a_wrong_clock
        own = own_client(source.clients, self._options, self._secret())
        return Floor(
            current_at=held if rises else floor.current_at, team=own.team if own else floor.team
        )
