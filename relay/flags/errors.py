"""What can be wrong with flags, and how much of a document that spoils."""

import re

MAX_DEPTH = 100
"""Levels of nesting in a document, after inlining. Evaluators everywhere recurse."""

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

_AT_BYTE = re.compile(r"\(byte (\d+)\)$")


class BadDocument(ValueError):
    """Nothing in it can be used."""


class BadFlag(ValueError):
    """One flag cannot be used. The others in its document may be fine."""

    def __init__(self, flag_set: str, key: str, cause: str) -> None:
        where = f" in set {flag_set[:100]!r}" if flag_set else ""
        super().__init__(f"flag {key[:100]!r}{where}: {cause[:200]}")
        self.id = flag_set, key


def with_line(error: Exception, json: bytes) -> str:
    """msgspec says at which byte it gave up, and editors count lines."""

    def place(found: re.Match[str]) -> str:
        at = int(found[1])
        return f"(line {json.count(b'\n', 0, at) + 1}, column {at - json.rfind(b'\n', 0, at)})"

    return _AT_BYTE.sub(place, str(error))
