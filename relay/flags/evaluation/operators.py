"""The operators that need only their arguments' values, with the meaning that flagd gives them.

Each takes what stood to the right of its name, evaluated: usually an array, but JsonLogic lets a
lone argument go without brackets. Too few arguments raise IndexError.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from relay.flags.evaluation.values import (
    NUMBERS,
    RuleError,
    array,
    equal,
    integer,
    less,
    number,
    text,
)
from relay.flags.evaluation.versions import sem_ver

type Operator = Callable[[Any], Any]

# What Go trims. Python would add four control characters.
_SPACES = "".join(c for c in map(chr, range(0x3001)) if c.isspace() and not "\x1c" <= c <= "\x1f")


def _first(values: Any) -> Any:
    return values[0] if type(values) is list and values else values


def _equal(values: Any) -> bool:
    return len(array(values)) >= 2 and equal(values[0], values[1])


def _identical(values: Any) -> bool:
    if type(values) is not list or len(values) < 2:
        return False
    a, b = values[:2]
    return (type(a) is type(b) or (type(a) in NUMBERS and type(b) in NUMBERS)) and equal(a, b)


def _ordering(holds: Callable[[Any, Any], bool]) -> Operator:
    def compare(values: Any) -> bool:
        if len(array(values)) < 2 or not holds(values[0], values[1]):
            return False
        return len(values) != 3 or holds(values[1], values[2])  # Three arguments mean "between".

    return compare


def _numbers(values: Any) -> list[float]:
    return [number(value) for value in array(values)]


def _add(values: Any) -> float:
    if type(values) is not list:
        return number(values)
    # sum() corrects its rounding errors, and flagd does not.
    return functools.reduce(operator.add, _numbers(values) or [0.0])


def _subtract(values: Any) -> float:
    numbers = _numbers(values) or [0.0, 0.0]
    return -numbers[0] if len(numbers) == 1 else functools.reduce(operator.sub, numbers)


def _quotient(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _remainder(values: Any) -> float:
    a, b = number(array(values)[0]), number(values[1])
    return math.fmod(a, b) if b and not math.isinf(a) else math.nan


def _in(values: Any) -> bool:
    needle = array(values)[0]
    haystack = values[1] if len(values) > 1 else None
    if type(haystack) is str:
        if type(needle) is not str:
            raise RuleError("only a string can be looked for in a string")
        return needle in haystack
    return type(haystack) is list and _among(needle, haystack)


def _among(needle: Any, items: list[Any]) -> bool:
    """An item that is an array stands for a range, and a number is compared with numbers."""
    numeric = type(needle) in NUMBERS
    amount = None
    for item in items:
        if type(item) is list:
            amount = number(needle) if amount is None else amount  # Long text is parsed once.
            low, high = item[0], item[1]
            if number(low) <= amount <= number(high):
                return True
        elif numeric:
            if number(item) == float(needle):
                return True
        elif type(item) is type(needle):
            if type(item) is dict:
                raise RuleError("objects cannot be compared")
            if item == needle:
                return True
    return False


def _found(values: Any) -> list[bool] | None:
    """For each item of the second array, whether the first has it."""
    if type(values) is not list or [type(value) for value in values] != [list, list]:
        return None
    held = {_identity(item) for item in values[0]}
    return [_identity(item) in held for item in values[1]]


def _identity(item: Any) -> object:
    if type(item) in NUMBERS:
        return float, repr(item + 0.0)  # As text, since a caller could choose numbers that collide.
    return object() if isinstance(item, list | dict) else item


def _merge(values: Any) -> list[Any]:
    if isinstance(values, str | int | float):
        return [values]
    merged = []
    for value in array(values):
        merged += value if type(value) is list else [value]
    return merged


def _cat(values: Any) -> str:
    if type(values) is str:
        return values
    joined = "".join([value if type(value) is str else text(value) for value in array(values)])
    return joined.strip(_SPACES) if len(values) > 1 else joined


def _substr(values: Any) -> str:
    whole, start = text(array(values)[0]), integer(values[1])
    if start < 0:
        start += len(whole)
    if not 0 <= start <= len(whole):
        return whole
    length = integer(values[2]) if len(values) == 3 else len(whole)
    end = len(whole) + length if length < 0 else start + length
    if end < start:
        raise RuleError("a substring ends before it starts")
    return whole[start:end]


def _set(values: Any) -> Any:
    if len(array(values)) < 3 or type(values[0]) is not dict:
        return values[0] if values else None
    if type(values[1]) is not str:
        raise RuleError("a member's name must be a string")
    return values[0] | {values[1]: values[2]}


def _affix(has: Callable[[str, str], bool]) -> Operator:
    def test(values: Any) -> bool | None:
        match values:
            case [str(whole), str(part)]:
                return has(whole, part)
        return None

    return test


OPERATORS: dict[str, Operator] = {
    "!": lambda values: not _first(values),
    "!!": lambda values: bool(_first(values)),
    "==": _equal,
    "!=": lambda values: not _equal(values),
    "===": _identical,
    "!==": lambda values: not _identical(values),
    "<": _ordering(less),
    "<=": _ordering(lambda a, b: less(a, b) or equal(a, b)),
    ">": _ordering(lambda a, b: less(b, a)),
    ">=": _ordering(lambda a, b: less(b, a) or equal(a, b)),
    "+": _add,
    "-": _subtract,
    "*": lambda values: math.prod(_numbers(values), start=1.0),
    "/": lambda values: functools.reduce(_quotient, _numbers(values) or [0.0]),
    "%": _remainder,
    "abs": lambda values: abs(number(_first(values))),
    "max": lambda values: max(_numbers(values), default=None),
    "min": lambda values: min(_numbers(values), default=None),
    "in": _in,
    "contains_all": lambda values: (found := _found(values)) is not None and all(found),
    "contains_any": lambda values: any(_found(values) or ()),
    "contains_none": lambda values: not any(_found(values) or ()),
    "merge": _merge,
    "set": _set,
    "cat": _cat,
    "substr": _substr,
    "starts_with": _affix(str.startswith),
    "ends_with": _affix(str.endswith),
    "sem_ver": sem_ver,
}
