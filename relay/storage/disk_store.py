"""The operator store in the state folder. Nothing is in force that a restart would lose."""

from pathlib import Path

import trio

from relay.flags.records import Record
from relay.flags.vespa import FlagData, OverrideId
from relay.state.overrides import Overrides, StoreUnavailable
from relay.state.problems import Problems
from relay.storage.audit import AuditLog
from relay.storage.journal import DamagedJournal, Journal


class DiskStore:
    plain_ids = False

    def __init__(
        self, state_dir: Path, overrides: Overrides, audit: AuditLog, problems: Problems
    ) -> None:
        """Load the store. Raises DamagedJournal, since to carry on would lift a kill."""
        self._overrides = overrides
        self._audit = audit
        self._journal = Journal(state_dir / "overrides.log", overrides.stored, Record, problems)
        self._writing = trio.Lock()
        try:
            self._journal.load()
        except DamagedJournal as error:
            raise DamagedJournal(
                f"{error}. Starting without it could lift a kill switch: restore it, "
                f"or move it away to start with the overrides of this node's peers, if any"
            ) from error

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Save what peers merge into the store, until cancelled."""
        await self._journal.keep(task_status=task_status)

    async def write(
        self, override_id: OverrideId, data: FlagData | None, *, author: str, reason: str | None
    ) -> None:
        flag_set, key = override_id
        overrides = self._overrides
        async with self._writing:
            held = overrides.stored.get(override_id) or Record(key, flag_set)
            record = held.followed_by(overrides.next_stamp(key), data, author)
            # Once it is on disk it must come into force, though the caller may have gone.
            with trio.CancelScope(shield=True):
                try:
                    await self._journal.save([record])
                except OSError as error:
                    raise StoreUnavailable(self._journal.explain(error)) from error
            before = overrides.live(held)
            overrides.stored.merge([record])
            await self._audit.add(
                "store", override_id, before=before, after=data, author=author, reason=reason
            )
