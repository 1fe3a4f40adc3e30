"""Views: the flags that one team and one selector can see, shared by all who ask the same.

A view follows the store at the cost of the flags that changed, and logs what they were, so that it
can tell any subscriber the way from its version to the newest. Whatever is made from a view (a
body, an ETag, a message) is made once per version, by `derive`.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from relay.flags.flag import Flag, FlagId, digest
from relay.flags.records import Published
from relay.flags.selector import Selector
from relay.state.clients import Scope
from relay.state.flag_table import FlagTable
from relay.state.overrides import Overrides

MIN_LOG = 1024  # Beyond an eighth of a view, or this many flags, a snapshot is about as cheap.
SMALL_LOG = 64  # Nor is a log much longer than its view of any use.
MIN_LOG_BYTES = 1 << 20  # The log keeps replaced flags alive: this much, or the view's size.


class Lens(NamedTuple):
    scope: Scope
    selector: Selector
    for_nodes: bool = False
    """Nodes get flags as the sources gave them, with overrides apart and a key in each of its
    sets. Everyone else gets overrides compiled in, and one flag for each key."""


class View:
    def __init__(
        self,
        lens: Lens,
        table: FlagTable,
        is_unknown: Callable[[str], bool],
        overrides: Overrides,
        version: int,
        modified_at: float,
    ) -> None:
        self.lens = lens
        self.version = version
        """The store's version when these flags last changed."""
        self.overrides_version = version
        self.modified_at = modified_at
        """On the wall clock: no earlier than when these flags last changed."""
        self.holders = 0
        self.flag_sets = lens.scope.flag_sets
        """The sets that can show here, or None for any."""
        if (wanted := lens.selector.flag_set) is not None:
            self.flag_sets = frozenset([wanted] if lens.scope.sees(wanted) else [])

        self._table, self._is_unknown, self._overrides = table, is_unknown, overrides
        self._published: dict[str, tuple[int, tuple[Published, ...]]] = {}
        self._log: deque[tuple[int, str, tuple[Flag, ...]]] = deque()
        self._log_bytes = 0
        self._log_reaches = version
        self._derived: dict[Callable[[View], Any], Any] = {}

        # Clients can make up any number of source names, so one that has no flags costs no search.
        source = lens.selector.source
        keys = table.keys_in(self.flag_sets if source is None or table.has_source(source) else ())
        overridden = overrides.keys()
        self._flags = {
            key: flags
            for key in chain(keys, overridden)
            if (flags := self._resolve(key, key in overridden))
        }
        self.size = _size(everything := list(self))
        self._fingerprints = sum([flag.fingerprint for flag in everything])
        if lens.for_nodes:
            for key in overridden:
                self._publish(key, version)

    @property
    def footprint(self) -> int:
        """The bytes of flags that it keeps alive."""
        return self.size + self._log_bytes

    def __iter__(self) -> Iterator[Flag]:
        return (flag for flags in self._flags.values() for flag in flags)

    def __len__(self) -> int:
        """How many keys."""
        return len(self._flags)

    def get(self, key: str) -> Flag | None:
        flags = self._flags.get(key)
        return flags[0] if flags else None

    @property
    def digest(self) -> bytes:
        return digest([self._fingerprints])

    def derive[T](self, make: Callable[[View], T]) -> T:
        """`make(view)`, remembered until the flags change."""
        if make not in self._derived:
            self._derived[make] = make(self)
        made: T = self._derived[make]
        return made

    def changes_since(self, version: int) -> dict[FlagId, Flag | None] | None:
        """The net changes, deletes first. None if the log does not reach back that far."""
        if version < self._log_reaches:
            return None
        then: dict[str, tuple[Flag, ...]] = {}
        for changed_at, key, old in reversed(self._log):
            if changed_at <= version:
                break
            then[key] = old
        deletes: dict[FlagId, Flag | None] = {}
        upserts: dict[FlagId, Flag | None] = {}
        for key, old in then.items():
            gone = {flag.flag_set: flag for flag in old}
            for flag in self._flags.get(key, ()):
                if gone.pop(flag.flag_set, None) != flag:
                    upserts[flag.id] = flag
            deletes.update((flag.id, None) for flag in gone.values())
        return deletes | upserts

    def overrides_since(self, version: int) -> list[Published]:
        """For nodes: the overrides and clears that changed, or all of them for a version of -1."""
        if version >= self.overrides_version:
            return []
        changed = (records for at, records in self._published.values() if at > version)
        return [record for records in changed for record in records]

    def refresh(self, keys: Collection[str], version: int) -> None:
        """Look again at these keys, which are all that can have changed."""
        overridden = self._overrides.keys()
        for key in keys:
            old, new = self._flags.get(key, ()), self._resolve(key, key in overridden)
            if new != old:
                self._replace(key, old, new)
                self._log.append((version, key, old))
                self._log_bytes += _size(old)
                self.version = version
            if self.lens.for_nodes and key in overridden:
                self._publish(key, version)
        if self.version == version:
            self.modified_at = time.time()
            self._derived.clear()
            self._trim_log()

    def _trim_log(self) -> None:
        keys = len(self._flags)
        most = max(min(MIN_LOG, 2 * keys + SMALL_LOG), keys // 8)
        most_bytes = max(MIN_LOG_BYTES, self.size)
        while len(self._log) > most or self._log_bytes > most_bytes:
            self._log_reaches, _, old = self._log.popleft()
            self._log_bytes -= _size(old)

    def _resolve(self, key: str, overridden: bool) -> tuple[Flag, ...]:
        by_set = self._table.with_key(key)
        if self.flag_sets is None or overridden:
            flags = tuple(by_set.values())
        else:
            flags = tuple([by_set[name] for name in self.flag_sets if name in by_set])
        if overridden:
            if not self.lens.for_nodes:
                flags = self._overrides.apply(key, flags, known=not self._is_unknown(key))
            flags = tuple(flag for flag in flags if self._shows(flag))
        elif (source := self.lens.selector.source) is not None:
            flags = tuple([flag for flag in flags if flag.source == source])
        if len(flags) > 1:
            # As in flagd, the greatest set wins a key.
            flags = tuple(sorted(flags, key=lambda flag: flag.flag_set, reverse=True))
            return flags if self.lens.for_nodes else flags[:1]
        return flags

    def _shows(self, flag: Flag) -> bool:
        in_set = self.flag_sets is None or flag.flag_set in self.flag_sets
        if not flag.source:  # Made up by a forced override. In no set, it is for everyone.
            return in_set or not flag.flag_set
        return in_set and self.lens.selector.source in (None, flag.source)

    def _replace(self, key: str, old: tuple[Flag, ...], new: tuple[Flag, ...]) -> None:
        for flag in old:
            self.size -= len(flag.json)
            self._fingerprints -= flag.fingerprint
        for flag in new:
            self.size += len(flag.json)
            self._fingerprints += flag.fingerprint
        if new:
            self._flags[key] = new
        else:
            del self._flags[key]

    def _publish(self, key: str, version: int) -> None:
        _, old = self._published.get(key, (0, ()))
        new = tuple(
            record for record in self._overrides.published(key) if self._may_know(record, old)
        )
        if new != old:
            self._published[key] = version, new
            self.overrides_version = version

    def _may_know(self, record: Published, told: tuple[Published, ...]) -> bool:
        """Even the key of an override must not reach a team that cannot see the flag."""
        scope = self.lens.scope
        if record.flag_set is not None:
            if self.flag_sets is not None and record.flag_set not in self.flag_sets:
                return False
            if scope.link is None:
                return True
        return (
            scope.sees_all
            or record.key in self._flags
            or self._is_unknown(record.key)
            or any(old.flag_set == record.flag_set for old in told)  # It must hear the clear.
        )


def _size(flags: Iterable[Flag]) -> int:
    return sum([len(flag.json) for flag in flags])
