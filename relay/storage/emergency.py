"""flag.db, the emergency file. Removing it clears its overrides; no broken edit does.

Its last good overrides are kept in the state folder, with the time at which each was noticed.
"""

import fcntl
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
from relay.state.problems import Problems
from relay.storage.audit import AuditLog
from relay.storage.disk import write_atomically
from relay.storage.journal import Journal
from relay.watch import read_file, watch_file

_SUBJECT = "emergency file"


class EmergencyFile:
    def __init__(
        self,
        path: Path,
        state_dir: Path,
        overrides: Overrides,
        audit: AuditLog,
        problems: Problems,
        misfit: Callable[[FlagData], str | None],
    ) -> None:
        """`misfit` says why an override does not fit the flags that the node holds, if so."""
        self.path = path
        self._problems = problems
        self._overrides = overrides
        self._audit = audit
        self._misfit = misfit
        self._copy = Journal(
            state_dir / "overrides-emergency.log", overrides.emergency, Record, problems
        )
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
        try:
            wanted = _overrides_in(content)
        except (BadFlagData, OSError) as error:
            self._refuse(str(error))
            return
        table = self._overrides.emergency
        held = {record.id: record.data for record in table if record.data}
        # `"false"` for `false` is a broken edit too, but need not hold up the other entries.
        misfits = {i: problem for i, data in wanted.items() if (problem := self._misfit(data))}
        wanted |= {i: held[i] for i in misfits if i in held}
        if misfits:
            self._refuse("; ".join(misfits.values()))
        else:
            self._problems.clear(_SUBJECT)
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
        outcome = "its last good overrides stay in force"
        self._problems.report(_SUBJECT, "refused", f"{self.path}: {cause}", outcome=outcome)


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
        case FileNotFoundError() | NotADirectoryError():
            return {}
        case OSError():
            raise content
    return parse_flag_list(content)
