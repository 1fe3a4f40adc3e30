"""What a rule can read, and how much work it may do.

A rule's own length is its author's business. All other work comes from the context, through a
variable that is read or an array that is looped over, so both are paid for in steps.
"""

import time
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from relay.flags.evaluation.values import RuleError, integer

# A step is about one operator applied, mostly under half a microsecond and at worst two. One flag
# may loop over a few thousand items, and the flags of one request share four times as many.
MAX_FLAG_STEPS = 50_000
SHARED_STEPS = 200_000
OWN_STEPS = 200  # Each flag brings these, so that greedy ones cannot fail a modest one, or a kill.

BYTES_PER_STEP = 32  # Text is copied, searched and hashed in C.
SHORT_TEXT = 128  # Ids and addresses are free: counting them would cost more than using them.


class TooMuchWork(RuleError):
    def __init__(self) -> None:
        super().__init__("the context is too large for this flag's targeting")


class Scope:
    """One request's context, ready for any number of flags, one at a time."""

    __slots__ = ("_flag_steps", "_spender", "_steps", "_weights", "data", "flagd", "outer")

    def __init__(self, context: Mapping[str, Any]) -> None:
        self.flagd: dict[str, Any] = {"flagKey": "", "timestamp": int(time.time())}
        self.data: Any = {**context, "$flagd": self.flagd}
        """What `var` reads: the context, or inside a loop the current item."""
        self.outer: tuple[Any, ...] = ()
        """Inside a loop, what `var` tries before `data`."""
        self._steps, self._flag_steps = SHARED_STEPS, 0
        """How many are left, to the request and to the flag that spent last."""
        self._spender: str | None = None
        self._weights: dict[int, tuple[int, object]] = {}
        """By id, with the value, so that its id is not used again."""

    def spend(self, steps: int) -> None:
        # Each flag's allowance starts here, so that the many which spend nothing pay nothing.
        if self._spender != self.flagd["flagKey"]:
            self._spender = self.flagd["flagKey"]
            self._steps += OWN_STEPS
            self._flag_steps = min(self._steps, MAX_FLAG_STEPS)
        if steps > self._flag_steps:
            raise TooMuchWork
        self._steps -= steps
        self._flag_steps -= steps

    def pay_for[T](self, value: T) -> T:
        if (known := self._weights.get(id(value))) is None:
            self.spend(1)  # Weighing is work too, so stop first if nothing is left.
            known = self._weights[id(value)] = weigh(value), value
        self.spend(known[0])
        return value


def weigh(value: Any) -> int:
    """The steps that any one operator could need for this value."""
    if isinstance(value, list | dict):
        json = msgspec.json.encode(value)  # Its commas count the items at every depth.
        return json.count(b",") + 1 + len(json) // BYTES_PER_STEP
    return len(value) // BYTES_PER_STEP if type(value) is str else 0


def split_path(path: str) -> list[str]:
    return [part for part in path.split(".") if part]


def look_up(data: Any, path: Iterable[str]) -> Any:
    """Follow a path through objects and arrays. None if it leads nowhere."""
    for part in path:
        if type(data) is dict:
            data = data.get(part)
        elif type(data) is list and 0 <= (index := integer(part)) < len(data):
            data = data[index]
        else:
            return None
    return data
