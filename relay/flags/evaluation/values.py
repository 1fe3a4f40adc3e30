"""How flagd turns one JSON type into another.

JsonLogic engines differ most here. flagd's has two ways to read a number, a forgiving one for
comparisons and a strict one for arithmetic, and holds every number as a double.
"""

import math
import re
from decimal import Decimal
from typing import Any

NUMBERS = (int, float)
"""Test with `type(value) in NUMBERS`, since `isinstance` takes a boolean for an integer."""

# What Go's ParseFloat takes. Python's float() also takes spaces and the digits of other scripts.
_DIGITS = "[0-9]++(?:_[0-9]++)*+"
_DECIMAL = re.compile(
    rf"[+-]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][+-]?{_DIGITS})?"
)
_HEXADECIMAL = re.compile(
    r"[+-]?0x(?:[\da-f]++\.?[\da-f]*+|\.[\da-f]++)p[+-]?\d++", re.ASCII | re.IGNORECASE
)
_NAMED = re.compile(r"[+-]?inf(?:inity)?|nan", re.ASCII | re.IGNORECASE)


class RuleError(Exception):
    """A rule cannot be applied. The message reaches callers, so it never quotes the rule."""


def number(value: Any) -> float:
    """Read an operand of arithmetic. Text that is no number counts as 0."""
    if type(value) in NUMBERS:
        return float(value)
    if type(value) is str:
        return _parse(value) or 0.0
    raise RuleError("an operator needs a number")


def loose_number(value: Any) -> float:
    """Read an operand of a comparison. What is no number becomes NaN, which equals nothing."""
    if type(value) is str:
        if not value.strip():
            return 0.0
        parsed = _parse(value)
        if parsed is None or (math.isinf(parsed) and not _NAMED.fullmatch(value)):
            return math.nan
        return parsed
    if isinstance(value, int | float):
        return float(value)
    return 0.0 if value is None else math.nan


def integer(value: Any) -> int:
    """Read an index or a count, dropping any fraction."""
    exact = number(value)
    return int(exact) if math.isfinite(exact) else -(2**63)  # Out of every range, as in Go.


def text(value: Any) -> str:
    if type(value) is str:
        return value
    if value is None:
        return ""
    if type(value) not in NUMBERS:
        raise RuleError("an operator needs a string or a number")
    shortest = repr(float(value))
    if "e" in shortest:
        return format(Decimal(shortest), "f")
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(shortest, shortest.removesuffix(".0"))


def array(value: Any) -> list[Any]:
    if type(value) is not list:
        raise RuleError("an operator needs an array")
    return value


def equal(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    if type(a) is str and type(b) is str:
        return a == b
    return loose_number(a) == loose_number(b)


def less(a: Any, b: Any) -> bool:
    if type(a) is str and type(b) is str:
        return a < b
    return loose_number(a) < loose_number(b)


def _parse(digits: str) -> float | None:
    if _DECIMAL.fullmatch(digits) or _NAMED.fullmatch(digits):
        return float(digits)
    try:
        return float.fromhex(digits) if _HEXADECIMAL.fullmatch(digits) else None
    except OverflowError:  # As float() does for a decimal, and Go for both.
        return -math.inf if digits.startswith("-") else math.inf
