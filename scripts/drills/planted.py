"""`relay` with a bug put in, to show that the checker can fail.

python -m drills.planted BUG serve ...
"""

import sys


def age() -> None:
    """A lost stream does not start the age."""
    from relay.state.freshness import Freshness

    Freshness.cut_off = lambda self, since: self


def version() -> None:
    """A snapshot on disk is missing a flag."""
    from relay.storage import fgs

    encode = fgs.encode
    fgs.encode = lambda header, changes: encode(header, list(changes)[1:])


def override() -> None:
    """A restart forgets the writes that were acknowledged."""
    from relay.storage.journal import Journal

    Journal.load = lambda self: None


def convergence() -> None:
    """After a few failures in a row, a node stops trying."""
    from relay.upstream import follow

    backoff = follow.backoff
    follow.backoff = lambda failures, *more: 3600 if failures > 3 else backoff(failures, *more)


BUGS = {bug.__name__: bug for bug in (age, version, override, convergence)}

if __name__ == "__main__":
    from relay.cli import main

    BUGS[sys.argv[1]]()
    sys.exit(main(sys.argv[2:]))
