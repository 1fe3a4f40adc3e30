"""The one error that stops a node from starting."""

import difflib
from collections.abc import Iterable


class BadSetting(ValueError):
    """The operator must change something. The message says what, and holds no secret."""


def nearest(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """The end of a message about a name that is not known, if another is much like it."""
    close = difflib.get_close_matches(name, list(known), 1, likeness)
    return f"; did you mean {close[0]!r}?" if close else ""
