"""A node's sources, each joined to what stands in for it in an outage.

A source is filled from its local snapshot, then from its file or upstream. This is the one place
where `upstream` and `storage` meet.
"""

from pathlib import Path

import trio

from relay.config.address import FileAddress
from relay.config.errors import BadSetting
from relay.config.settings import Settings, SourceSettings
from relay.state.node import NodeState
from relay.state.source import Source
from relay.storage.snapshot import LocalSnapshot
from relay.upstream.file import follow_file
from relay.upstream.follow import Follower
from relay.upstream.intake import Intake
from relay.upstream.session import Credentials


class Sources:
    def __init__(self, state: NodeState, settings: Settings, state_dir: Path) -> None:
        self._state, self._settings, self._state_dir = state, settings, state_dir
        self._snapshots: list[LocalSnapshot] = []

    async def start(self, nursery: trio.Nursery) -> None:
        """Returns once all that is on disk has been read. Raises BadSetting."""
        for source, options in zip(self._state.store.sources, self._settings.sources, strict=True):
            await self._start(nursery, source, options)
        for snapshot in self._snapshots:
            nursery.start_soon(snapshot.run)

    async def settle(self) -> None:
        """Wait for upstream for a while, after which having no flags is an answer."""
        await trio.sleep(self._settings.startup_wait_secs)
        self._state.settle()

    async def save(self) -> None:
        for snapshot in self._snapshots:
            await snapshot.save()

    async def _start(self, nursery: trio.Nursery, source: Source, options: SourceSettings) -> None:
        state, settings, address = self._state, self._settings, options.address
        credentials = Credentials(options)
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

        if not source.is_file:
            nursery.start_soon(Follower(state, settings, options, credentials, intake).run)
        elif source.freshness is None:
            raise BadSetting(f"{source.name}: {fault}")
