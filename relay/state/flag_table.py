"""A collection of flags that can be searched by key and by flag set, and changed in place."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from relay.flags.flag import Flag, FlagId, digest


class FlagTable(Mapping[FlagId, Flag]):
    def __init__(self) -> None:
        self._by_key: dict[str, dict[str, Flag]] = {}
        self._keys_by_set = defaultdict[str, set[str]](set)
        self._sources = defaultdict[str, int](int)
        self._count = 0
        self._fingerprints = 0

    def __getitem__(self, flag_id: FlagId) -> Flag:
        return self._by_key[flag_id[1]][flag_id[0]]

    def __iter__(self) -> Iterator[FlagId]:
        return ((flag_set, key) for key, sets in self._by_key.items() for flag_set in sets)

    def __len__(self) -> int:
        return self._count

    @property
    def digest(self) -> bytes:
        return digest([self._fingerprints])

    @property
    def flag_sets(self) -> Collection[str]:
        return self._keys_by_set.keys()

    def has_source(self, source: str) -> bool:
        return source in self._sources

    def flags(self) -> list[Flag]:
        return [flag for sets in self._by_key.values() for flag in sets.values()]

    def find(self, flag_id: FlagId) -> Flag | None:
        sets = self._by_key.get(flag_id[1])
        return sets.get(flag_id[0]) if sets else None

    def with_key(self, key: str) -> Mapping[str, Flag]:
        """By flag set."""
        return self._by_key.get(key, {})

    def keys_in(self, flag_sets: Collection[str] | None) -> Collection[str]:
        """The keys in these sets, or in any."""
        if flag_sets is None:
            return self._by_key.keys()
        return {key for flag_set in flag_sets for key in self._keys_by_set.get(flag_set, ())}

    def put(self, flag_id: FlagId, flag: Flag | None) -> Flag | None:
        """Add, replace or delete, and return what was there."""
        flag_set, key = flag_id
        sets = self._by_key.setdefault(key, {})
        if old := sets.pop(flag_set, None):
            self._count -= 1
            self._fingerprints -= old.fingerprint
            self._sources[old.source] -= 1
            if not self._sources[old.source]:
                del self._sources[old.source]
        if flag:
            sets[flag_set] = flag
            self._count += 1
            self._fingerprints += flag.fingerprint
            self._sources[flag.source] += 1
            if not old:
                self._keys_by_set[flag_set].add(key)
        elif old:
            self._keys_by_set[flag_set].remove(key)
            if not self._keys_by_set[flag_set]:
                del self._keys_by_set[flag_set]
        if not sets:
            del self._by_key[key]
        return old
