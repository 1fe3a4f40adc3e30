"""Faster forms of the tests that most rules make: one value against a constant.

Each gives what its entry in `operators` gives, having done the constant's share of the work once.
"""

from collections.abc import Callable
from typing import Any

from relay.flags.evaluation.scope import Scope
from relay.flags.evaluation.values import NUMBERS, equal, number
from relay.flags.evaluation.versions import COMPARISONS, version

type Step = Callable[[Scope], Any]
"""A compiled piece of a rule."""


def shortcut(name: str, subject: Step, constants: list[Any]) -> Step | None:
    match name, constants:
        case "==", [str(wanted)]:
            return lambda scope: (
                value == wanted if type(value := subject(scope)) is str else equal(value, wanted)
            )
        case "starts_with", [str(prefix)]:
            return lambda scope: (
                value.startswith(prefix) if type(value := subject(scope)) is str else None
            )
        case "ends_with", [str(suffix)]:
            return lambda scope: (
                value.endswith(suffix) if type(value := subject(scope)) is str else None
            )
        case "in", [list(items)]:
            return _member(subject, items)
        case "sem_ver", [str(sign), other] if sign in COMPARISONS and (bound := version(other)):
            compare = COMPARISONS[sign]
            return lambda scope: compare(own, bound) if (own := version(subject(scope))) else None
    return None


def _member(subject: Step, items: list[Any]) -> Step | None:
    if not all(type(item) is str or type(item) in NUMBERS for item in items):
        return None
    texts = frozenset(item for item in items if type(item) is str)
    numbers = frozenset(map(number, items))

    def member(scope: Scope) -> bool:
        value = subject(scope)
        if type(value) is str:
            return value in texts
        return type(value) in NUMBERS and float(value) in numbers

    return member
