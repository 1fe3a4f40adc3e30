"""Noticing that a file has changed, however it was changed.

Editors rename over a file, Kubernetes swaps a link above it, and some tools keep its size and
modification time. Polling `stat` by the unresolved path sees them all, on every file system.
A file is read once it has stopped changing, since half a YAML file can be a valid one.
"""

import errno
import hashlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path

import trio

from relay.signals import next_tick
from relay.state.problems import Problems

log = logging.getLogger(__name__)

POLL_SECS = 0.1  # An edit should show at once, but waking up is most of what an idle node costs.
SLOW_POLL_SECS = 0.2  # For settings, certificates and secrets, of which a node may have many.
STILL_SECS = 0.05  # Over a tick of the file system's clock, so a later write gets a new stamp.
RETRY_SECS = 0.25  # For a file that cannot be read, which may pass with no change to it.
MAX_RESTLESS_LOOKS = 20  # A file that never stops changing is still read, about once a second.
SETTLE_SECS = 0.1  # For a key to follow its certificate.
MAX_BYTES = 64 << 20

_LASTING = (errno.ENOENT, errno.EFBIG)  # Faults that cannot end unless `stat` changes too.

type _Stamp = tuple[int | None, ...]


def read_file(path: Path, max_bytes: int = MAX_BYTES) -> bytes | OSError:
    """The file's content, or why there is none."""
    try:
        with open(path, "rb", opener=_open_at_once) as file:
            if (size := os.fstat(file.fileno()).st_size) <= max_bytes:
                data = file.read(size + 1)  # It allocates all that it is asked for.
                if len(data) > size:  # A pipe has no size, and a file can grow.
                    data += file.read(max_bytes - size)
                if len(data) <= max_bytes:
                    return data
    except OSError as error:
        return error
    except MemoryError:
        return OSError(errno.ENOMEM, "there is not enough memory", str(path))
    return OSError(errno.EFBIG, f"larger than the limit of {max_bytes} bytes", str(path))


def _open_at_once(path: str, flags: int) -> int:
    """A named pipe with no writer would hold the watcher for ever, even once it is replaced."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def watch_file(
    path: Path, max_bytes: int = MAX_BYTES, *, urgent: bool = True
) -> AsyncIterator[bytes | OSError]:
    """Yield what `read_file` gives: at once, and then each time that it differs."""
    return _Watcher(path, max_bytes, POLL_SECS if urgent else SLOW_POLL_SECS)


class _Watcher(AsyncIterator[bytes | OSError]):
    def __init__(self, path: Path, max_bytes: int, poll_secs: float) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._poll_secs = poll_secs
        self._stamp: _Stamp | None = None
        """Of the version that needs no further look."""
        self._seen: bytes | str | None = None

    async def __anext__(self) -> bytes | OSError:
        while True:
            # Start-up does not wait for stillness. It looks again afterwards instead.
            stamp = None if self._seen is None else await self._next_version()
            content, mark = await trio.to_thread.run_sync(self._read, abandon_on_cancel=True)
            if stamp and (now := self._stat()) != stamp and now[:2] == stamp[:2]:
                continue  # It was written to while we read it.
            may_pass = isinstance(content, OSError) and content.errno not in _LASTING
            self._stamp = None if may_pass else stamp
            if mark != self._seen:
                self._seen = mark
                return content
            if may_pass:
                await trio.sleep(RETRY_SECS)

    async def _next_version(self) -> _Stamp | None:
        """Wait for a change and then for stillness. None if there is none to be had."""
        while (stamp := self._stat()) == self._stamp:
            await next_tick(self._poll_secs)
        for _ in range(MAX_RESTLESS_LOOKS):
            await trio.sleep(STILL_SECS)
            if stamp == (stamp := self._stat()):
                return stamp
        return None

    def _stat(self) -> _Stamp:
        try:
            stat = self._path.stat()
        except OSError as error:
            return (error.errno,)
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
            async for _ in watch_file(path, urgent=False):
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
