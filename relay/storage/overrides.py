"""All that a node keeps of overrides, put together, and the key that writes them."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from relay.config.errors import BadSetting
from relay.config.settings import Settings, read_secret
from relay.flags.records import Inherited
from relay.net.peer import join_address
from relay.state.clients import hash_key, new_key
from relay.state.in_force import first_misfit
from relay.state.node import NodeState
from relay.storage.audit import AuditLog
from relay.storage.disk import write_atomically
from relay.storage.disk_store import DiskStore
from relay.storage.emergency import EmergencyFile
from relay.storage.journal import DamagedJournal, Journal
from relay.watch import read_file

if TYPE_CHECKING:
    from relay.storage.zookeeper import ZooKeeperStore

log = logging.getLogger(__name__)

EMERGENCY_FILE = "flag.db"
KEY_FILE = "operator.key"
URL_FILE = "operator.url"
"""Where the node listens, so that the state folder is all that a command needs to be told."""


class KeptOverrides:
    def __init__(self, state: NodeState, settings: Settings, state_dir: Path) -> None:
        """Load what was saved, which must happen before any parent is heard. Raises BadSetting."""
        self._state, self._settings, self._state_dir = state, settings, state_dir
        overrides, problems = state.store.overrides, state.problems
        audit = AuditLog(state_dir / "audit.log")
        self.store = _open_store(state, settings.overrides.zookeeper, state_dir, audit)
        self.emergency_file = (settings.overrides.file or state_dir / EMERGENCY_FILE).absolute()
        misfit = partial(first_misfit, state.store)
        self._emergency = EmergencyFile(
            self.emergency_file, state_dir, overrides, audit, problems, misfit
        )
        path = state_dir / "overrides-inherited.log"
        self._inherited = Journal(path, overrides.inherited, Inherited, problems)
        if state.role != "origin":  # With no parent left, nobody could ever clear them.
            self._inherited.load_copy()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Start it once saved flags are loaded, which the emergency file is checked against."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._state.store.overrides.expire_on_time)
            await nursery.start(self._inherited.keep)
            await nursery.start(self._emergency.run)
            await nursery.start(self.store.run)
            if not self._state.access.has_operator:
                await self._admit_the_operator()
            with suppress(OSError):  # Commands then need --url.
                await trio.to_thread.run_sync(self._note_the_url)
            task_status.started()

    async def _admit_the_operator(self) -> None:
        access, problems = self._state.access, self._state.problems
        try:
            key = await trio.to_thread.run_sync(_operator_key, self._state_dir / KEY_FILE)
            access.admit_operator(hash_key(key))
        except (OSError, BadSetting) as error:
            outcome = f"{self.emergency_file} is the way to override a flag here"
            problems.report("operator key", "disk", str(error), outcome=outcome)

    def _note_the_url(self) -> None:
        settings, path = self._settings, self._state_dir / URL_FILE
        host = "localhost" if settings.listen in ("0.0.0.0", "::") else settings.listen
        scheme = "https" if settings.tls else "http"
        line = f"{scheme}://{join_address(host, settings.sync_port)}\n".encode()
        if read_file(path) != line:
            path.write_bytes(line)


def _open_store(
    state: NodeState, zookeeper: str | None, state_dir: Path, audit: AuditLog
) -> DiskStore | ZooKeeperStore:
    overrides, problems = state.store.overrides, state.problems
    try:
        if not zookeeper:
            return DiskStore(state_dir, overrides, audit, problems)
        from relay.storage.zookeeper import ZooKeeperStore

        return ZooKeeperStore(zookeeper, state_dir, overrides, audit, problems)
    except DamagedJournal as error:
        raise BadSetting(str(error)) from None
    except ModuleNotFoundError:
        raise BadSetting("overrides.zookeeper needs: pip install 'flag-relay[zookeeper]'") from None
    except ValueError as error:
        raise BadSetting(f"overrides.zookeeper is not HOST:PORT,...[/CHROOT]: {error}") from None


def _operator_key(path: Path) -> str:
    if not path.exists():
        write_atomically(path, f"{new_key()}\n".encode())
        log.info("made %s, with which `relay override` works on this host", path)
    return read_secret(path)
