"""Making a flag stand alone: `$ref`s inlined, and rules in the form that every provider takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from relay.flags.errors import MAX_DEPTH, TOO_DEEP
from relay.flags.flag import canonical

_ROOM = MAX_DEPTH - 2  # A definition lies inside the document and its "flags".


class Inlined(NamedTuple):
    value: Any
    depth: int
    added_bytes: int
    """What inlining added. Values are shared, so a bomb is measured without being built."""


class Evaluators:
    """A document's `$evaluators`. Each method raises ValueError for a cycle or too much depth."""

    def __init__(self, rules: Mapping[str, Any]) -> None:
        self._rules = rules
        self._done: dict[str, Inlined] = {}
        self._faults: dict[tuple[str, int], str] = {}
        """By name and room, so that a thousand flags with one bad `$ref` cost one walk."""
        self._under_way: list[str] = []

    def check(self) -> None:
        """Find the faults of evaluators that no flag uses."""
        for name in self._rules:
            self._named(name, _ROOM)

    def inline(self, value: Any, room: int = _ROOM) -> Inlined:
        """As in flagd, a `$ref` to no evaluator stays, and fails only when it is evaluated."""
        if not isinstance(value, dict | list):
            return Inlined(value, 0, 0)
        if room <= 0:
            raise ValueError(TOO_DEEP)
        if isinstance(value, list):
            parts = [self.inline(item, room - 1) for item in value]
            value = [part.value for part in parts]
        elif len(value) == 1 and isinstance(name := value.get("$ref"), str) and name in self._rules:
            return self._named(name, room)
        else:
            parts = [self.inline(item, room - 1) for item in value.values()]
            value = {key: part.value for key, part in zip(value, parts, strict=True)}
        depth = 1 + max((part.depth for part in parts), default=0)
        return Inlined(value, depth, sum(part.added_bytes for part in parts))

    def _named(self, name: str, room: int) -> Inlined:
        if name in self._under_way:
            cycle = [*self._under_way[self._under_way.index(name) :], name]
            raise ValueError(f"$evaluators refer to each other in a cycle: {' -> '.join(cycle)}")
        if fault := self._faults.get((name, room)):
            raise ValueError(fault)
        if name not in self._done:
            if len(self._under_way) >= MAX_DEPTH:
                raise ValueError(f"$refs are {TOO_DEEP}")
            self._under_way.append(name)
            try:
                value, depth, added = self.inline(self._rules[name], room)
            except ValueError as error:
                self._faults[name, room] = str(error)
                raise
            finally:
                self._under_way.pop()
            self._done[name] = Inlined(value, depth, added + len(canonical(self._rules[name])))
        if self._done[name].depth > room:
            raise ValueError(TOO_DEEP)
        return self._done[name]


def with_whole_weights(rule: Any, done: dict[int, Any] | None = None) -> Any:
    """Write a `fractional` weight of 50.0 as 50. flagd takes both; the Python provider does not.

    What inlining shared stays shared, so the cost is that of the document as it was written.
    """
    if not isinstance(rule, dict | list):
        return rule
    done = {} if done is None else done
    if id(rule) not in done:
        whole: Any
        if isinstance(rule, list):
            whole = [with_whole_weights(item, done) for item in rule]
        else:
            whole = {name: with_whole_weights(item, done) for name, item in rule.items()}
            if isinstance(buckets := whole.get("fractional"), list):
                whole["fractional"] = list(map(_with_whole_weight, buckets))
        done[id(rule)] = whole
    return done[id(rule)]


def _with_whole_weight(bucket: Any) -> Any:
    match bucket:
        case [variant, float(weight)] if weight.is_integer():
            return [variant, int(weight)]
    return bucket
