"""A node's sources, each joined to what stands in for it in an outage.

A source is filled from its local snapshot, then from its file or upstream, or failing that from
the bootstrap file. This is the one place where `upstream` and `storage` meet.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from relay.config.address import FileAddress
from relay.config.errors import BadSetting
from relay.config.settings import Settings, SourceSettings
from relay.state.node import NodeState
from relay.state.source import Source
from relay.storage.snapshot import LocalSnapshot, snapshots_in
from relay.upstream.credentials import Credentials
from relay.upstream.file import follow_file
from relay.upstream.follow import Follower
from relay.upstream.intake import Intake

if TYPE_CHECKING:
    from relay.storage.bootstrap import Bootstrap

log = logging.getLogger(__name__)


class Sources:
    def __init__(self, state: NodeState, settings: Settings, state_dir: Path) -> None:
        self._state, self._settings, self._state_dir = state, settings, state_dir
        self._credentials: list[Credentials] = []
        self._snapshots: list[LocalSnapshot] = []
        self._bootstrap: Bootstrap | None = None

    async def start(self, nursery: trio.Nursery) -> None:
        """Returns once all that is on disk has been read. Raises BadSetting."""
        for source, options in zip(self._state.store.sources, self._settings.sources, strict=True):
            await self._start(nursery, source, options)
        for snapshot in self._snapshots:
            nursery.start_soon(snapshot.run)
        if self._snapshots and not all(source.freshness for source in self._state.store.sources):
            ours = {snapshot.path for snapshot in self._snapshots}
            for path in set(snapshots_in(self._state_dir)) - ours:
                log.warning("%s is not used: it is for another URI, selector or client_id", path)

    async def settle(self) -> None:
        """Wait for upstream, then try the bootstrap. After that, having no flags is an answer."""
        await trio.sleep(self._settings.startup_wait_secs)
        if self._bootstrap:
            await self._bootstrap.fill(on_tried=self._settle)
        self._settle()

    def _settle(self) -> None:
        if not self._state.settled:
            self._state.settle()

    def reconfigure(self, settings: Settings) -> None:
        """Take the secrets that the new settings give."""
        for credentials in self._credentials:
            credentials.reconfigure(settings.sources, self._state.problems)

    async def save(self) -> None:
        for snapshot in self._snapshots:
            await snapshot.save()
        if self._bootstrap:
            await self._bootstrap.save()

    async def _start(self, nursery: trio.Nursery, source: Source, options: SourceSettings) -> None:
        state, settings, address = self._state, self._settings, options.address
        credentials = Credentials(options)
        self._credentials.append(credentials)
        intake = Intake(state, source, settings, 0 if source.is_file else options.empty_grace_secs)
        fault = None
        if isinstance(address, FileAddress):
            fault = await nursery.start(follow_file, address.path, intake, settings)

        if settings.local_snapshots:
            snapshot = LocalSnapshot(
                state, source, settings, options, self._state_dir, lambda: credentials.secret.value
            )
            self._snapshots.append(snapshot)
            intake.on_changes = snapshot.note
            await snapshot.restore()

        if source.is_file:
            if source.freshness is None:
                raise BadSetting(f"{source.name}: {fault}")
            return
        nursery.start_soon(Follower(state, settings, options, credentials, intake).run)

        if settings.bootstrap and not self._bootstrap:
            from relay.storage.bootstrap import Bootstrap  # It loads cryptography.

            self._bootstrap = Bootstrap(
                state,
                source,
                settings.bootstrap,
                options,
                self._state_dir,
                secret=lambda: credentials.secret.value,
                delivered=lambda: intake.has_delivered,
                on_changes=intake.on_changes,
            )
            nursery.start_soon(self._bootstrap.keep_floor)
