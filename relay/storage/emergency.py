"""flag.db, the emergency file. Removing it clears its overrides; no broken edit does.

Its last good overrides are kept in the state folder, with the time at which each was noticed.
"""

import fcntl
import logging
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import trio

from relay.flags.records import Record
from relay.flags.vespa import BadFlagData, FlagData, OverrideId, encode_flag_list, parse_flag_list
from relay.state.overrides import Overrides
from relay.storage.audit import AuditLog
from relay.storage.disk import write_atomically
from relay.storage.journal import Journal
from relay.watch import read_file, watch_file

logger = logging.getLogger(__name__)


class EmergencyFile:
    def __init__(
        self,
        path: Path,
        state_dir: Path,
        overrides: Overrides,
        audit: AuditLog,
        misfit: Callable[[FlagData], str | None],
    ) -> None:
        """`misfit` says why an override does not fit the flags that the node holds, if so."""
        self.path = path
        self.problem: str | None = None
        self._overrides = overrides
        self._audit = audit
        self._misfit = misfit
        self._copy = Journal(state_dir / "overrides-emergency.log", overrides.emergency, Record)
        self._copy.load_copy()

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Follow the file until cancelled. Started once it has been read."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self._copy.keep)
            contents = watch_file(self.path)
            await self._take(await anext(contents))
            task_status.started()
            async for content in contents:
                await self._take(content)

    async def _take(self, content: bytes | OSError) -> None:
        self.problem = None
        try:
            wanted = _overrides_in(content)
        except (BadFlagData, OSError) as error:
            self._refuse(str(error))
            return
        table = self._overrides.emergency
        held = {record.id: record.data for record in table if record.data}
        for override_id, data in wanted.items():
            # `"false"` for `false` is a broken edit too, but need not hold up the other entries.
            if problem := self._misfit(data):
                self._refuse(problem)
                wanted[override_id] = held.get(override_id, data)
        changed = [i for i in held.keys() | wanted.keys() if held.get(i) != wanted.get(i)]
        # A key's entries share a stamp, so that their order does not depend on past edits.
        stamps = {key: self._overrides.next_stamp(key) for _, key in changed}
        table.merge(
            (table.get((flag_set, key)) or Record(key, flag_set)).followed_by(
                stamps[key], wanted.get((flag_set, key)), self.path.name
            )
            for flag_set, key in held.keys() | wanted.keys()
            if key in stamps
        )
        for override_id in changed:
            after = wanted.get(override_id)
            await self._audit.add(
                "emergency",
                override_id,
                before=held.get(override_id),
                after=after,
                author=str(self.path),
                reason=after.reason if after else None,
            )

    def _refuse(self, cause: str) -> None:
        self.problem = f"{self.path} is refused: {cause}"
        logger.error("%s; its last good overrides stay in force", self.problem)


def read_emergency_file(path: Path) -> dict[OverrideId, FlagData]:
    """Raises BadFlagData or OSError."""
    return _overrides_in(read_file(path))


@contextmanager
def editing_emergency_file(path: Path) -> Iterator[dict[OverrideId, FlagData]]:
    """Change the file as one step that no reader sees half of and no other editor undoes."""
    path = path.resolve()  # Replace a link's target, not the link.
    lock = os.open(path.with_name(f".{path.name}.lock"), os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        flags = read_emergency_file(path)
        yield flags
        owner = (path if path.exists() else path.parent).stat()
        mode = stat.S_IMODE(owner.st_mode) if path.exists() else 0o600
        json = msgspec.json.format(encode_flag_list(flags.values()))
        write_atomically(path, json + b"\n", mode=mode)
        if os.geteuid() == 0:  # Under sudo, leave a file that the node's own user can read.
            os.chown(path, owner.st_uid, owner.st_gid)
    finally:
        os.close(lock)


def _overrides_in(content: bytes | OSError) -> dict[OverrideId, FlagData]:
    match content:
        case FileNotFoundError():
            return {}
        case OSError():
            raise content
    return parse_flag_list(content)
