"""The audit log: one line of JSON for each write to an override that this node took."""

import logging
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec
import trio

from relay.flags.vespa import FlagData, OverrideId, describe

log = logging.getLogger(__name__)

_VERSION = 1


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def add(
        self,
        layer: Literal["emergency", "store"],
        override_id: OverrideId,
        *,
        before: FlagData | None,
        after: FlagData | None,
        author: str,
        reason: str | None,
    ) -> None:
        """Note a write that has happened. It cannot be cancelled, and a full disk only logs it."""
        flag_set, key = override_id
        action = "set" if after else "clear"
        why = f": {reason!r}" if reason else ""
        log.info("override %s of %s by %r%s", action, describe(override_id), author, why)
        line = msgspec.json.encode(
            {
                "version": _VERSION,
                "time": datetime.now(UTC),
                "who": author,
                "action": action,
                "layer": layer,
                "key": key,
                "flagSetId": flag_set,
                "before": before,
                "after": after,
                "reason": reason,
            }
        )
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._append, line + b"\n")
        except OSError as error:
            log.error("cannot add to %s (%s): %s", self._path, error.strerror, line.decode())

    def _append(self, line: bytes) -> None:
        # Opened for each line, so that the file can be rotated by renaming it.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        with os.fdopen(os.open(self._path, flags, 0o600), "wb") as file:
            file.write(line)
