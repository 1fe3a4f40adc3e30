"""A table in which the newest write wins, so it can be fed in any order, any number of times."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol, Self

import trio

from relay.flags.vespa import OverrideId


class Entry(Protocol):
    @property
    def id(self) -> OverrideId: ...

    def supersedes(self, held: Self | None) -> bool: ...


class Feed[T: Entry]:
    """A table's changes, for one reader. A slow reader gets only the newest of each entry."""

    def __init__(self) -> None:
        self._pending: dict[OverrideId, T] = {}
        self._arrived = trio.Event()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def put(self, entry: T) -> None:
        self._pending[entry.id] = entry
        self._arrived.set()

    def take_nowait(self) -> list[T]:
        taken, self._pending, self._arrived = self._pending, {}, trio.Event()
        return list(taken.values())

    async def take(self) -> list[T]:
        await self._arrived.wait()
        return self.take_nowait()


class OverrideTable[T: Entry]:
    """The newest entry for each override, clears included."""

    def __init__(self, on_change: Callable[[Collection[str]], None]) -> None:
        self._by_key: dict[str, dict[str | None, T]] = {}
        self._feeds: list[Feed[T]] = []
        self._on_change = on_change

    def __iter__(self) -> Iterator[T]:
        return (entry for entries in self._by_key.values() for entry in entries.values())

    def get(self, override_id: OverrideId) -> T | None:
        flag_set, key = override_id
        return self._by_key.get(key, {}).get(flag_set)

    def with_key(self, key: str) -> Collection[T]:
        return self._by_key.get(key, {}).values()

    def is_news(self, entry: T) -> bool:
        return entry.supersedes(self.get(entry.id))

    def merge(self, entries: Iterable[T]) -> None:
        changed = set()
        for entry in filter(self.is_news, entries):
            flag_set, key = entry.id
            self._by_key.setdefault(key, {})[flag_set] = entry
            changed.add(key)
            for feed in self._feeds:
                feed.put(entry)
        if changed:
            self._on_change(changed)

    @contextmanager
    def following(self) -> Iterator[Feed[T]]:
        self._feeds.append(feed := Feed[T]())
        try:
            yield feed
        finally:
            self._feeds.remove(feed)
