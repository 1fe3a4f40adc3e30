"""Selectors: the one expression by which a subscriber asks for some of the flags."""

import re
from typing import NamedTuple, Self

from relay.flags.names import without_credentials

MAX_LENGTH = 2048  # A long URL. Views are kept by selector, so each is memory that a client picks.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # Bad UTF-8 arrives as surrogates.


class BadSelector(ValueError):
    """The caller's selector is not well-formed."""


class UnknownFilter(BadSelector):
    """It is well-formed, but filters on something that flags do not have."""


class Selector(NamedTuple):
    flag_set: str | None = None
    source: str | None = None

    @classmethod
    def parse(cls, expression: str) -> Self:
        """Read it as flagd does: split at the first "=", with no trimming, lists or escapes."""
        if len(expression) > MAX_LENGTH:
            raise BadSelector(f"the selector is longer than {MAX_LENGTH} characters")
        if _NOT_TEXT.search(expression):
            raise BadSelector("the selector holds control characters or is not UTF-8")
        match expression.partition("="):
            case ("", "", ""):
                return cls()
            case ("flagSetId", "=", flag_set):
                return cls(flag_set=flag_set)
            case ("source", "=", source) | (source, "", ""):
                return cls(source=without_credentials(source))
            case _:
                name = without_credentials(expression.partition("=")[0])[:80]
                raise UnknownFilter(f"unknown selector filter {name!r}: use flagSetId= or source=")
