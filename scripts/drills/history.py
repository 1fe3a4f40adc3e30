"""The truth: every version that was published and every override that was written, with times."""

import json
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import trio

from drills import Violation
from tests.support.nodes import write_flags

type Values = dict[str, Any]
"""What each flag resolves to."""

NORMAL = "normal"
"""The value of a switch with no override."""


def values_of(definitions: dict[str, Any]) -> Values:
    return {key: each["variants"][each["defaultVariant"]] for key, each in definitions.items()}


class Versions:
    """The flag file. Its flag `version` says which version the other flags must be from."""

    def __init__(self, path: Path, size: int, switches: Iterable[str], rng: random.Random) -> None:
        self.path, self._size, self._rng = path, size, rng
        self._switches = dict.fromkeys(switches, NORMAL)
        self._values: Values = {f"flag-{number}": 0 for number in range(size)}
        self._published: list[tuple[float, int]] = []
        """When each version was, and a hash of its values."""
        self.publish()

    @property
    def latest(self) -> int:
        return len(self._published) - 1

    def publish(self, edits: int = 3) -> None:
        """Add, change and delete a few flags."""
        number, values = len(self._published), self._values
        for _ in range(edits):
            key = f"flag-{self._rng.randrange(self._size * 5 // 4)}"
            if self._rng.random() < 0.2:
                values.pop(key, None)
            else:
                values[key] = number
        values["version"] = number
        flags = {
            key: {"state": "ENABLED", "variants": {"it": value}, "defaultVariant": "it"}
            for key, value in (values | self._switches).items()
        }
        write_flags(self.path, flags)
        self._published.append((trio.current_time(), _hash(values)))

    def hold_back(self) -> None:
        """Count the last two versions as published only now. They may not have been read yet."""
        self._published[-2:] = [(trio.current_time(), each) for _, each in self._published[-2:]]

    def identify(self, values: Values) -> int:
        """Raises Violation unless they are one whole version, switches apart."""
        rest = {key: value for key, value in values.items() if key not in self._switches}
        number, whole = rest.get("version"), len(rest) + len(self._switches) == len(values)
        if not (whole and number in range(self.latest + 1)) or (
            self._published[number][1] != _hash(rest)
        ):
            raise Violation(f"it gave flags that were never published: {json.dumps(values):.2000}")
        return number

    def true_age(self, number: int, at: float) -> float:
        """How long a version had been out of date."""
        return max(0.0, at - self._published[number + 1][0]) if number < self.latest else 0.0


def _hash(values: Values) -> int:
    return hash(frozenset(values.items()))


@dataclass
class Write:
    value: str
    acknowledged_at: float = math.inf
    """A write with no answer, or a refusal, may or may not have taken effect."""
    sent: bool = True
    """False once its connection has been refused."""


class Switch:
    """A flag that one node overrides, one write at a time."""

    def __init__(self, key: str, writer: str) -> None:
        self.key, self.writer = key, writer
        self.writes = [Write(NORMAL, -math.inf)]

    def acknowledged_by(self, at: float) -> int:
        """The place of the last write that was."""
        places = reversed(range(len(self.writes)))
        return next(place for place in places if self.writes[place].acknowledged_at <= at)

    def find(self, value: str, earliest: int) -> int:
        """The place of the first write from `earliest` on that gives it. Raises Violation."""
        for place in range(earliest, len(self.writes)):
            if self.writes[place].sent and self.writes[place].value == value:
                return place
        raise Violation(
            f"it lost an override: {self.key} is {value!r}, after {self.writes[earliest].value!r}"
        )
