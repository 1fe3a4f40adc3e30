"""Generated flags, the same on every run, and changes to them that can be recognised on arrival."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from benchmarks.wire import field

AREAS = ("checkout", "search", "billing", "onboarding", "mobile", "ads", "profile", "shipping")
THINGS = ("banner", "ranking", "retry", "layout", "cache", "export", "wizard", "limit", "theme")
COUNTRIES = ("BR", "CA", "DE", "ES", "FR", "GB", "IN", "JP", "NL", "SE", "US")
VARIANTS: tuple[dict[str, Any], ...] = (
    *[{"on": True, "off": False}] * 7,
    {"control": "classic", "compact": "compact-v2", "wide": "wide-v3"},
    {"low": 25, "medium": 100, "high": 400},
    {"plain": {"columns": 2, "title": "Welcome"}, "rich": {"columns": 4, "title": "Hello"}},
)

# A user whom the generated rules can tell from others. `%d` is the user's number.
USER = (
    '{"targetingKey":"user-%d","email":"someone@example.com","country":"DE","plan":"pro",'
    '"appVersion":"4.12.1"}'
)


@dataclass(frozen=True)
class Change:
    keys: list[str]
    marker: bytes  # In the changed flags, and in nothing that was sent before.


class Flags:
    """A set of flags that changes. With `sets`, they are dealt out evenly over so many sets."""

    def __init__(self, count: int, *, sets: int = 0, seed: int = 1) -> None:
        self.sets = [f"team-{number:03}" for number in range(sets)]
        self.encoded = dict(_generate(count, sets, seed))
        self.keys = list(self.encoded)
        self._random = random.Random(seed)
        self._changes = 0

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, key: str) -> Any:
        return msgspec.json.decode(self.encoded[key])

    def members(self, flag_set: str) -> list[str]:
        return self.keys[self.sets.index(flag_set) :: len(self.sets)]

    def set_of(self, key: str) -> str:
        return str(self[key].get("metadata", {}).get("flagSetId", ""))

    def marker(self) -> str:
        self._changes += 1
        return f"change-{self._changes:06}"

    def change(self, flag_sets: Iterable[str] = ()) -> Change:
        """Edit one flag in each of `flag_sets`, or with none given, one flag."""
        groups = [self.members(name) for name in flag_sets] or [self.keys]
        return self.edit([self._random.choice(group) for group in groups])

    def edit(self, keys: list[str]) -> Change:
        marker = self.marker()
        for key in keys:
            flag = self[key]
            flag["defaultVariant"] = self._random.choice(list(flag["variants"]))
            flag.setdefault("metadata", {})["version"] = marker
            self.encoded[key] = _encode(flag)
        return Change(keys, marker.encode())

    def document(self, flag_set: str = "") -> bytes:
        flags = self.encoded
        if flag_set:
            flags = {key: flags[key] for key in self.members(flag_set)}
        return msgspec.json.encode({"flags": flags})

    def snapshot(self, flag_set: str = "") -> bytes:
        """A SyncFlagsResponse as a stock client gets it."""
        return field(1, self.document(flag_set))

    def delta(self, change: Change) -> bytes:
        """A SyncFlagsResponse of upserts, less its revision."""
        ops = []
        for key in change.keys:
            flag_set = field(3, self.set_of(key)) if self.sets else b""
            op = field(1, 1) + field(2, key) + flag_set + field(4, bytes(self.encoded[key]))
            ops.append(field(4, op))
        return field(3, True) + b"".join(ops)


def _encode(flag: dict[str, Any]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(flag, order="sorted"))


@cache
def _generate(count: int, sets: int, seed: int) -> dict[str, msgspec.Raw]:
    rng = random.Random(seed)
    flags = {}
    for number in range(count):
        area = rng.choice(AREAS)
        variants = rng.choice(VARIANTS)
        flag: dict[str, Any] = {
            "state": "DISABLED" if number % 30 == 29 else "ENABLED",
            "variants": variants,
            "defaultVariant": rng.choice(list(variants)),
            "source": "flags.json",
            "metadata": {"owner": area},
        }
        if number % 3 == 0:
            flag["targeting"] = _targeting(rng, list(variants))
        if sets:
            flag["metadata"]["flagSetId"] = f"team-{number % sets:03}"
        flags[f"{area}-{rng.choice(THINGS)}-{number}"] = _encode(flag)
    return flags


def _targeting(rng: random.Random, variants: list[str]) -> dict[str, Any]:
    first, second = rng.sample(variants, 2)
    share = rng.choice((1, 5, 10, 25, 50))
    rollout = {"fractional": [[first, share], [second, 100 - share]]}
    country = {"in": [{"var": "country"}, rng.sample(COUNTRIES, rng.randint(2, 6))]}
    staff = {"ends_with": [{"var": "email"}, f"@{rng.choice(AREAS)}.example.com"]}
    version = {"sem_ver": [{"var": "appVersion"}, ">=", f"4.{rng.randint(0, 20)}.0"]}
    plan = {"==": [{"var": "plan"}, rng.choice(("free", "pro", "enterprise"))]}
    rules: list[dict[str, Any]] = [
        rollout,
        {"if": [country, first, second]},
        {"if": [staff, first, rollout]},
        {"if": [{"and": [version, plan]}, first, None]},
        {"if": [staff, first, {"and": [country, version]}, rollout, second]},
    ]
    return rng.choice(rules)
