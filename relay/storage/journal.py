"""A table of overrides kept on disk, where a write costs one append and one fsync.

Each line is a CRC-32 in hex, a space and JSON. The first is a header, and each of the others is an
entry. A crash can tear only the last line, whose write was never acknowledged. At each start and
stop, and when old entries pile up, the file is replaced by one that holds only the newest.
"""

import logging
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import trio

from relay.flags.flag import canonical
from relay.flags.vespa import OverrideId
from relay.state.override_table import Entry, OverrideTable
from relay.state.problems import Problems
from relay.storage.disk import write_atomically

log = logging.getLogger(__name__)

_VERSION = 1
_SPARE_LINES = 1000  # Beyond twice the entries, so that rewriting costs a write little on average.
_RETRY_SECS = 1.0  # How soon a disk that was full is tried again.


class DamagedJournal(Exception):
    pass


class _Header(msgspec.Struct):
    version: int
    entries: int
    """How many were there when the file was last replaced, which shows if it was cut short."""


class Journal[T: Entry]:
    def __init__(
        self, path: Path, table: OverrideTable[T], kind: type[T], problems: Problems
    ) -> None:
        self.path = path
        self._problems = problems
        self._table = table
        self._kind = kind
        self._saved: dict[OverrideId, T] = {}
        self._appended: int | None = None  # None: the file's end cannot be trusted.
        self._writing = trio.Lock()

    def load(self) -> None:
        """Fill the table from the file. Raises DamagedJournal, after merging what came before."""
        entries = []
        try:
            for entry in self._read():
                entries.append(entry)
        except FileNotFoundError, NotADirectoryError:
            pass
        except (OSError, ValueError) as error:
            raise DamagedJournal(f"{self.path} is damaged: {error}") from error
        finally:
            self._table.merge(entries)
            self._saved = {entry.id: entry for entry in self._table}

    def load_copy(self) -> None:
        """Like `load`, for a table whose truth lies elsewhere: damage is only reported."""
        try:
            self.load()
        except DamagedJournal as error:
            self._problems.mention("saved overrides", "disk", f"{error}; using what can be read")

    async def save(self, entries: Iterable[T], *, tidy: bool = False) -> None:
        """Make `entries` durable, or raise OSError."""
        async with self._writing:
            news = {e.id: e for e in entries if e.supersedes(self._saved.get(e.id))}
            if not news and not (tidy and self._saved and self._appended != 0):
                return
            try:
                await trio.to_thread.run_sync(self._write, news, tidy)
            except OSError as error:
                self._problems.report(self.path.name, "disk", self.explain(error))
                raise
            self._problems.clear(self.path.name)

    def explain(self, error: OSError) -> str:
        return f"cannot write {self.path}: {error.strerror}"

    async def keep(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Save whatever is merged into the table, until cancelled, and once more then."""
        with self._table.following() as feed:
            task_status.started()
            try:
                await self._save_all()
                while True:
                    try:
                        await self.save(await feed.take())
                    except OSError:
                        await self._save_all()
            finally:
                with trio.CancelScope(shield=True), suppress(OSError):
                    await self.save(self._table, tidy=True)

    async def _save_all(self) -> None:
        while True:
            with suppress(OSError):
                return await self.save(self._table, tidy=True)
            await trio.sleep(_RETRY_SECS)

    def _read(self) -> Iterator[T]:
        *lines, torn = self.path.read_bytes().split(b"\n")
        if not lines:
            raise ValueError("it has no header")
        header = _decode(lines[0], 1, _Header)
        if header.version != _VERSION:
            raise ValueError(f"it is of version {header.version}, and this relay reads {_VERSION}")
        for number, line in enumerate(lines[1:], start=2):
            yield _decode(line, number, self._kind)
        if len(lines) - 1 < header.entries:
            raise ValueError(f"it ends after {len(lines) - 1} of its {header.entries} entries")
        if torn:
            log.warning("%s ends in a write that never finished; dropping it", self.path)

    def _write(self, news: dict[OverrideId, T], tidy: bool) -> None:
        appended, self._appended = self._appended, None
        if tidy or appended is None or appended > len(self._saved) + _SPARE_LINES:
            self._replace(self._saved | news)
        else:
            try:
                self._append(news.values())
                self._appended = appended + len(news)
            except FileNotFoundError:
                self._replace(self._saved | news)
        self._saved |= news

    def _append(self, entries: Iterable[T]) -> None:
        with os.fdopen(os.open(self.path, os.O_WRONLY | os.O_APPEND), "wb") as file:
            file.writelines(map(_encode, entries))
            file.flush()
            os.fsync(file)

    def _replace(self, entries: dict[OverrideId, T]) -> None:
        lines = map(_encode, [_Header(_VERSION, len(entries)), *entries.values()])
        write_atomically(self.path, b"".join(lines))
        self._appended = 0


def _encode(value: object) -> bytes:
    json = canonical(value)
    return b"%08x %b\n" % (zlib.crc32(json), json)


def _decode[V](line: bytes, number: int, kind: type[V]) -> V:
    checksum, _, json = line.partition(b" ")
    if checksum != b"%08x" % zlib.crc32(json):
        raise ValueError(f"line {number} fails its checksum")
    try:
        return msgspec.json.decode(json, type=kind)
    except msgspec.DecodeError as error:
        raise ValueError(f"line {number}: {error}") from error
