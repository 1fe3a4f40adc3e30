"""`sem_ver`: semantic versions as flagd reads them, with an optional v and optional later parts."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

from relay.flags.evaluation.values import NUMBERS, text

type Version = tuple[int, int, int, bool, tuple[tuple[int, int | str], ...]]
"""Major, minor, patch, whether it is a release, and the pre-release parts: in sorting order."""

MAX_LENGTH = 256  # npm's limit. Longer text is no version, so it is neither parsed nor kept.

_NUMBER = "0|[1-9][0-9]*"
_PART = f"(?:{_NUMBER}|[0-9]*+[A-Za-z-][0-9A-Za-z-]*+)"
_VERSION = re.compile(
    rf"[vV]?({_NUMBER})(?:\.({_NUMBER})(?:\.({_NUMBER})"
    rf"(?:-({_PART}(?:\.{_PART})*))?(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?)?)?"
)

COMPARISONS: dict[str, Callable[[Version, Version], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "^": lambda a, b: a[0] == b[0],
    "~": lambda a, b: a[:2] == b[:2],
}


def sem_ver(values: Any) -> bool | None:
    if type(values) is not list or len(values) != 3 or type(values[1]) is not str:
        return None
    left, compare, right = version(values[0]), COMPARISONS.get(values[1]), version(values[2])
    return compare(left, right) if left and compare and right else None


def version(value: Any) -> Version | None:
    if type(value) is str:
        return _parse(value) if len(value) <= MAX_LENGTH else None
    # Outside this range Go prints a number with an exponent.
    if type(value) in NUMBERS and (value == 0 or 1e-4 <= value < 1e6):
        return _parse(text(value))
    return None


@functools.lru_cache(maxsize=1024)  # Many users run few versions.
def _parse(name: str) -> Version | None:
    if not (match := _VERSION.fullmatch(name)):
        return None
    major, minor, patch, prerelease = match.groups("")
    parts = tuple((0, int(p)) if p.isdigit() else (1, p) for p in prerelease.split("."))
    return int(major), int(minor or 0), int(patch or 0), not prerelease, parts
