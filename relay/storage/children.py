"""Who followed this node, kept over a restart.

Its children come back one by one, as their retries fall due. Had it forgotten them, it would say
meanwhile that a change or a kill switch has reached everyone.
"""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Literal, NoReturn

import msgspec
import trio

from relay.config.settings import RetrySettings
from relay.signals import next_tick
from relay.state.fleet import Fleet, Remembered
from relay.storage.disk import write_atomically
from relay.storage.moment import Moment

log = logging.getLogger(__name__)

LOOK_SECS = 1
SECS_PER_CHILD = 0.001  # Between writes, so that a large fleet's churn costs a node very little.
REFRESH_SECS = 60  # After a crash, a child's last contact seems older by at most this.
CONNECT_SECS = 15  # For a child to connect, once its retry is due.


class _File(msgspec.Struct):
    version: Literal[1]
    written: Moment
    children: list[Remembered]


class KnownChildren:
    def __init__(self, fleet: Fleet, retry: RetrySettings, state_dir: Path) -> None:
        """Lists the saved ones as lost, at least for as long as they could take to return."""
        self._fleet, self._path = fleet, state_dir / "children.json"
        self._saving = trio.Lock()
        self._lists_any = False
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=_File)
        except FileNotFoundError, NotADirectoryError:
            return
        except (OSError, ValueError, RecursionError) as error:
            log.error("ignoring %s: %s", self._path, error)
        else:
            wait_secs = max(retry.max_secs, RetrySettings().max_secs) + CONNECT_SECS
            fleet.expect(saved.children, Moment.now().since(saved.written), wait_secs)
        self._lists_any = True

    async def run(self) -> NoReturn:
        saved, saved_at = self._fleet.turnover, -math.inf
        while True:
            await next_tick(LOOK_SECS)
            if saved != self._fleet.turnover or trio.current_time() > saved_at + REFRESH_SECS:
                saved, saved_at = self._fleet.turnover, trio.current_time()
                await self.save()
                await trio.sleep(SECS_PER_CHILD * sum(1 for _ in self._fleet))

    async def save(self) -> None:
        """A disk that fails is reported by the snapshots, which lose far more by it."""
        async with self._saving:
            if (children := self._fleet.remembered()) or self._lists_any:
                data = msgspec.json.encode(_File(1, Moment.now(), children))
                with suppress(OSError):
                    await trio.to_thread.run_sync(write_atomically, self._path, data, b"\n")
                    self._lists_any = bool(children)
