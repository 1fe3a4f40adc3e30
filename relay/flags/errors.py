"""What can be wrong with flags, and how much of a document that spoils."""

MAX_DEPTH = 100
"""Levels of nesting in a document, after inlining. Evaluators everywhere recurse."""

TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"


class BadDocument(ValueError):
    """Nothing in it can be used."""


class BadFlag(ValueError):
    """One flag cannot be used. The others in its document may be fine."""

    def __init__(self, flag_set: str, key: str, cause: str) -> None:
        where = f" in set {flag_set[:100]!r}" if flag_set else ""
        super().__init__(f"flag {key[:100]!r}{where}: {cause[:200]}")
        self.id = flag_set, key
