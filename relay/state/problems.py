"""What is wrong at present. Each problem is logged when it starts and shown until it ends."""

import logging
from typing import NamedTuple

import trio

log = logging.getLogger(__name__)

MENTION_SECS = 300  # Long enough for someone who saw a client fail to come and look.


class Problem(NamedTuple):
    kind: str
    """A fixed word, which anyone may see."""
    message: str
    """The cause, which may name hosts and flags."""


class Problems:
    def __init__(self) -> None:
        self.by_subject: dict[str, Problem] = {}
        self._mentioned_at: dict[str, float] = {}

    def report(self, subject: str, kind: str, message: str, *, outcome: str = "") -> None:
        """The same problem again, as on each retry, is not logged again."""
        problem = Problem(kind, message)
        if self.by_subject.get(subject) != problem:
            self.by_subject[subject] = problem
            log.warning("%s: %s%s", subject, message, outcome and f"; {outcome}")

    def mention(self, subject: str, kind: str, message: str) -> None:
        """Report an event, which nothing will come to clear."""
        self.report(subject, kind, message)
        self._mentioned_at[subject] = trio.current_time()

    def forget_the_past(self) -> None:
        for subject, at in list(self._mentioned_at.items()):
            if trio.current_time() - at > MENTION_SECS:
                del self._mentioned_at[subject]
                self.clear(subject)

    def clear(self, subject: str) -> bool:
        return self.by_subject.pop(subject, None) is not None
