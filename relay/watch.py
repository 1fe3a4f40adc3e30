"""Noticing that a file has changed, however it was changed.

Editors rename over a file, Kubernetes swaps a link above it, and some tools keep its size and
modification time. Polling `stat` by the unresolved path sees them all, on every file system.
"""

import errno
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path

import trio

from relay.state.problems import Problems

log = logging.getLogger(__name__)

POLL_SECS = 0.05  # A stat costs microseconds, and an edit should show at once.
SETTLE_SECS = 0.1  # For a writer to finish, and for a key to follow its certificate.
MAX_BYTES = 64 << 20
CLOCK_GRAIN_NS = 50_000_000  # Two writes this close can share a timestamp, so we look again.


def read_file(path: Path, max_bytes: int = MAX_BYTES) -> bytes | OSError:
    """The file's content, or why there is none."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        return error
    if len(data) > max_bytes:
        return OSError(errno.EFBIG, f"larger than the limit of {max_bytes} bytes", str(path))
    return data


def watch_file(path: Path, max_bytes: int = MAX_BYTES) -> AsyncIterator[bytes | OSError]:
    """Yield what `read_file` gives: at once, and then each time that it differs."""
    return _Watcher(path, max_bytes)


class _Watcher(AsyncIterator[bytes | OSError]):
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._stamp: tuple[int, ...] | None = None
        self._seen: bytes | str | None = None

    async def __anext__(self) -> bytes | OSError:
        while True:
            stamp = self._stat()
            if stamp is None or stamp != self._stamp:
                content, mark = await trio.to_thread.run_sync(self._read)
                self._stamp = stamp if isinstance(content, bytes) else None
                if mark != self._seen:
                    self._seen = mark
                    return content
                if isinstance(content, OSError):
                    await trio.sleep(4 * POLL_SECS)  # An absent file may stay so for years.
            await trio.sleep(POLL_SECS)

    def _stat(self) -> tuple[int, ...] | None:
        """What identifies this version of the file, or None if that cannot be told yet."""
        try:
            stat = self._path.stat()
        except OSError:
            return None
        if abs(time.time_ns() - stat.st_ctime_ns) < CLOCK_GRAIN_NS:
            return None
        return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def _read(self) -> tuple[bytes | OSError, bytes | str]:
        content = read_file(self._path, self._max_bytes)
        if isinstance(content, OSError):
            return content, str(content)
        return content, hashlib.sha256(content).digest()


class Reloading[T]:
    """Something made from files, and made again when they change. `load` raises ValueError."""

    def __init__(self, subject: str, paths: Iterable[Path | None], load: Callable[[], T]) -> None:
        self.value = load()
        self._subject = subject
        self._paths = {path for path in paths if path}
        self._load = load

    async def run(
        self, problems: Problems, on_load: Callable[[T], object] = lambda _: None
    ) -> None:
        """A bad version is reported, and the last good one stays."""

        async def follow(path: Path) -> None:
            first = True
            async for _ in watch_file(path):
                await trio.sleep(SETTLE_SECS)
                if self.reload(problems, on_load) and not first:
                    log.info("%s reloaded", self._subject)
                first = False

        async with trio.open_nursery() as nursery:
            for path in self._paths:
                nursery.start_soon(follow, path)

    def reload(self, problems: Problems, on_load: Callable[[T], object]) -> bool:
        try:
            self.value = self._load()
        except ValueError as error:
            problems.report(self._subject, "reload", str(error), outcome="keeping the last good")
            return False
        problems.clear(self._subject)
        on_load(self.value)
        return True
