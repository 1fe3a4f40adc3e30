"""`fractional`: the same user always lands on the same side of a percentage rollout.

flagd's releases agree on the arithmetic and differ in the bytes that they hash: v2 takes a
string's UTF-8, and v3 the deterministic CBOR of any JSON value.
"""

from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Literal, Self

import mmh3
import msgspec

from relay.flags.evaluation.scope import SHORT_TEXT, Scope
from relay.flags.evaluation.values import NUMBERS

type HashVersion = Literal["v2", "v3"]

type Hasher = Callable[[Any, Scope], bytes | None]
"""From the first argument to the bytes to hash. An array there is already the first share."""

MAX_TOTAL_WEIGHT = 2**31 - 1
_CBOR_PAIR = b"\x82"  # An array of two items follows.


class Split(msgspec.Struct, frozen=True):
    """Shares of the hash space, each with its outcome."""

    outcomes: list[Any]
    ends: list[int]

    @classmethod
    def of(cls, arguments: list[Any]) -> Self | None:
        """Read the [outcome, weight] pairs after any bucketing value. None if they are unusable."""
        outcomes, ends, total = [], [], 0
        for share in arguments if type(arguments[0]) is list else arguments[1:]:
            if type(share) is not list or not share or isinstance(share[0], list | dict):
                return None
            weight = 1 if len(share) == 1 or share[1] is None else share[1]
            if type(weight) not in NUMBERS or weight % 1:
                return None
            total += max(int(weight), 0)  # A computed ramp is negative before it starts.
            outcomes.append(share[0])
            ends.append(total)
        return cls(outcomes, ends) if 0 < total <= MAX_TOTAL_WEIGHT else None

    def pick(self, hashed: bytes | None) -> Any:
        if hashed is None:
            return None
        ends = self.ends
        return self.outcomes[bisect_right(ends, mmh3.mmh3_32_uintdigest(hashed) * ends[-1] >> 32)]


def _utf8(first: Any, scope: Scope) -> bytes | None:
    if type(first) is str:
        return first.encode() if type(scope.data) is dict else None
    if (first is None or type(first) is list) and (user := _targeting_key(scope)):
        return (_flag_key(scope) + user).encode()
    return None


def _cbor(first: Any, scope: Scope) -> bytes | None:
    if type(first) is list:
        user = _targeting_key(scope)
        return _CBOR_PAIR + _encode(_flag_key(scope)) + _encode(user) if user else None
    return None if first is None else _encode(_whole_numbers(first, scope))


def _encode(value: Any) -> bytes:
    # Short text is nearly all that is hashed, and a call to cbor2 costs more than a whole rule.
    if type(value) is str and (size := len(utf8 := value.encode())) < 256:
        return (b"%c%b" % (0x60 + size, utf8)) if size < 24 else (b"\x78%c%b" % (size, utf8))
    import cbor2

    return cbor2.dumps(value, canonical=True)


HASHERS: dict[HashVersion, Hasher] = {"v2": _utf8, "v3": _cbor}


def _targeting_key(scope: Scope) -> str | None:
    key = scope.data.get("targetingKey") if type(scope.data) is dict else None
    if type(key) is not str:
        return None
    return key if len(key) <= SHORT_TEXT else scope.pay_for(key)


def _flag_key(scope: Scope) -> str:
    """Inside a loop the data is an item, and flagd no longer knows the flag."""
    return scope.flagd["flagKey"] if scope.data.get("$flagd") is scope.flagd else ""


def _whole_numbers(value: Any, scope: Scope) -> Any:
    """Make 1.0 hash like 1, wherever CBOR has an integer for it."""
    if type(value) is dict:
        scope.spend(len(value))
        return {key: _whole_numbers(item, scope) for key, item in value.items()}
    if type(value) is list:
        scope.spend(len(value))
        return [_whole_numbers(item, scope) for item in value]
    if type(value) is float and value.is_integer() and -(2**63) <= value < 2**64:
        return int(value)
    return value
