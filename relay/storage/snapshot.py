"""Local snapshots: what a source held, and how old that was, for a restart in an outage.

There are two files, each replaced atomically. The base holds every flag. The `.recent` file holds
a newer header and the flags that have changed since that base, so that neither one edit among
100,000 flags nor the news that they are still current costs a rewrite of them all. The base alone
is a whole version with a true age.
"""

import hashlib
import hmac
import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import trio

from relay.config.address import FileAddress
from relay.config.settings import Settings, SourceSettings
from relay.flags.flag import Changes, Flag, FlagId, canonical
from relay.signals import next_tick
from relay.state.freshness import Freshness
from relay.state.node import NodeState
from relay.state.source import Source
from relay.storage import fgs
from relay.storage.disk import write_atomically
from relay.storage.fgs import FLAGS_PER_LINE, BadFile, Contents
from relay.storage.moment import Moment

log = logging.getLogger(__name__)

LOOK_SECS = 0.3  # Leaves most of a second for the write, and gathers a burst of edits into one.


class _Header(fgs.Header, kw_only=True):
    written: Moment
    age_secs: Annotated[float, msgspec.Meta(ge=0)]
    base: str | None = None
    """In a `.recent` file, the seal of the base that it adds to."""


def file_stem(options: SourceSettings) -> str:
    """What a source's files in the state folder are named for."""
    if options.client_id:
        return options.client_id
    address = options.address
    if isinstance(address, FileAddress):
        place = [str(address.path.absolute())]
    else:
        place = [address.url, options.source_name, options.selector]
    return hashlib.sha256(json.dumps(place).encode()).hexdigest()[:16]


def snapshots_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("local-*.fgs"))


async def peek_at_flags(folder: Path) -> list[Flag]:
    """The flags of every snapshot, in use or not. No seal is checked, so this is only advice."""
    flags: list[Flag] = []
    for base in snapshots_in(folder):
        found: dict[FlagId, Flag | None] = {}
        for path in base, base.with_suffix(".recent"):
            with suppress(OSError, BadFile):
                found |= await fgs.decode_flags(fgs.split("local", path.read_bytes())[1])
        flags += filter(None, found.values())
    return flags


class LocalSnapshot:
    def __init__(
        self,
        state: NodeState,
        source: Source,
        settings: Settings,
        options: SourceSettings,
        folder: Path,
        secret: Callable[[], str | None],
    ) -> None:
        self._state, self._source, self._secret = state, source, secret
        self._owner = canonical([file_stem(options), options.selector])
        self.path = folder / f"local-{file_stem(options)}.fgs"
        self._recent_path = self.path.with_suffix(".recent")
        self._subject = f"local snapshot of {source.name}"
        self._refresh_secs = settings.answer_secs / 2
        self._saving = trio.Lock()

        self._base_key: bytes | None = None
        """None unless the base on disk is the one that `_changed` counts from."""
        self._base_seal = ""
        self._changed: set[FlagId] = set()
        self._saved: object = None
        self._saved_at = -math.inf

    def note(self, changes: Changes) -> None:
        """Has to hear of every change to the source's flags."""
        self._changed.update(changes)

    async def restore(self) -> None:
        """Fill the source if it has nothing, and there is a snapshot that is whole and ours."""
        source, key = self._source, self._key()
        if source.freshness:
            return
        try:
            seal, payload = await trio.to_thread.run_sync(_read, self.path, key)
            header = fgs.decode_header(payload, _Header)
            flags = await fgs.decode_flags(payload)
        except FileNotFoundError, NotADirectoryError:
            return
        except BadFile as error:
            log.error("ignoring the local snapshot %s: %s", self.path, error)
            return
        changes: Changes = {}
        try:
            _, payload = await trio.to_thread.run_sync(_read, self._recent_path, key)
            recent = fgs.decode_header(payload, _Header)
            if recent.base == seal:  # Or else a new base was written, and then came a crash.
                changes, header = await fgs.decode_flags(payload), recent
        except FileNotFoundError:
            pass
        except BadFile as error:
            log.error("ignoring %s, and using the snapshot before it: %s", self._recent_path, error)

        now = trio.current_time()
        written = now - Moment.now().since(header.written)
        try:
            clients = tuple(client.cut_off(written) for client in header.read_clients(written))
        except BadFile as error:
            log.error("ignoring the local snapshot %s: %s", self.path, error)
            return
        if source.freshness:  # Its file was mended meanwhile.
            return
        freshness = Freshness.aged("local", header.age_secs, written)
        Contents(header, {**flags, **changes}, clients).fill(self._state.store, source, freshness)
        self._base_key, self._base_seal, self._changed = key, seal, set(changes)
        self._saved = self._standing()
        log.info(
            "restored %d flags, %d s old, from %s",
            len(source.flags),
            freshness.whole_age(now),
            self.path,
        )

    async def run(self) -> NoReturn:
        while True:
            await next_tick(LOOK_SECS)
            # While a link is up, time itself is news: the flags are still current.
            unheard = trio.current_time() - self._saved_at >= self._refresh_secs
            due = self._standing() != self._saved or (self._source.connected_to and unheard)
            if due and not await self.save():
                await trio.sleep(self._refresh_secs)

    async def save(self) -> bool:
        """Write what the source holds now. A failure is reported, and the last snapshot stays."""
        async with self._saving:
            if self._source.freshness is None:
                return True
            standing, started = self._standing(), trio.current_time()
            try:
                await self._write(self._source.freshness)
            except (OSError, MemoryError) as error:
                cause = error.strerror if isinstance(error, OSError) else "not enough memory"
                message = f"cannot write {self.path}: {cause}"
                outcome = "serving on, but a restart would lose the changes since the last write"
                self._state.problems.report(self._subject, "disk", message, outcome=outcome)
                self._state.meters.count("snapshot_writes", outcome="failed")
                return False
            self._state.meters.count("snapshot_writes", outcome="ok")
            self._saved, self._saved_at = standing, started
            if self._state.problems.clear(self._subject):
                log.info("%s can be written again", self.path)
            return True

    async def _write(self, freshness: Freshness) -> None:
        """All that is written is taken before the first checkpoint, so it is one version."""
        source, key = self._source, self._key()
        age = trio.current_time() - fgs.known_current_at(freshness)
        header = _Header.of(source, written=Moment.now(), age_secs=max(0.0, age))
        most_changes = FLAGS_PER_LINE if len(source.flags) > FLAGS_PER_LINE else 0
        has_base = self._base_key == key and self.path.exists()
        if has_base and len(self._changed) <= most_changes:
            header.base = self._base_seal
            changes = [(flag_id, source.flags.find(flag_id)) for flag_id in self._changed]
            lines = await fgs.encode(header, changes)
            await trio.to_thread.run_sync(_write, self._recent_path, key, lines)
        else:
            self._base_key, self._changed = None, set()
            lines = await fgs.encode(header, ((flag.id, flag) for flag in source.flags.flags()))
            self._base_seal = await trio.to_thread.run_sync(self._write_base, key, lines)
            self._base_key = key

    def _write_base(self, key: bytes, lines: list[bytes]) -> str:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        seal = _write(self.path, key, lines)
        self._recent_path.unlink(missing_ok=True)
        return seal

    def _standing(self) -> object:
        """Differs whenever there is something new to write, other than the time."""
        source, freshness = self._source, self._source.freshness
        return freshness and (
            self._secret(),
            source.flags.digest,
            canonical(source.context),
            source.clients,
            source.lineage,
            freshness.live or freshness.stale_since,
        )

    def _key(self) -> bytes:
        """With no secret anyone can derive it, and the seal is a checksum."""
        return hmac.digest((self._secret() or "").encode(), self._owner, "sha256")


def _seal(key: bytes, *payload: bytes) -> str:
    mac = hmac.new(key, fgs.label("local"), "sha256")
    for piece in payload:
        mac.update(piece)
    return mac.hexdigest()


def _write(path: Path, key: bytes, lines: list[bytes]) -> str:
    seal = _seal(key, *lines)
    write_atomically(path, fgs.first_line("local", seal), *lines)
    return seal


def _read(path: Path, key: bytes) -> tuple[str, bytes]:
    try:
        seal, payload = fgs.split("local", path.read_bytes())
    except FileNotFoundError, NotADirectoryError:
        raise
    except OSError as error:
        raise BadFile(f"cannot read it: {error.strerror}") from None
    if not hmac.compare_digest(seal.encode(), _seal(key, payload).encode()):
        raise BadFile("it is damaged, or was written for another source, selector or secret")
    return seal, payload
