"""Keeping the blind spot to its stated length, in the cases where no heartbeat fails.

A large message can trickle in for minutes. A process can be frozen, and wake to a backlog of
messages that each say "current" and are an hour old. Either way the link goes unheard for too
long, so its age counts from the proof before that, until it has been heard steadily again.
"""

import math

from relay.config.settings import Settings
from relay.upstream.link import Link


class Vigil:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._backlog_secs = settings.answer_secs
        self._blind_secs = settings.heartbeat_secs + settings.answer_secs
        self._heard_at = self._proven_at = link.heard_at
        self._doubted_until = -math.inf

    @property
    def overdue_at(self) -> float:
        """A polled link has no blind spot, since its age grows from each request."""
        return math.inf if self._link.polled else self._link.heard_at + self._blind_secs

    def review(self, now: float) -> None:
        """Correct the link's freshness. Call it whenever the link speaks, and at `overdue_at`."""
        link = self._link
        if self.overdue_at == math.inf:
            return
        if link.heard_at - self._heard_at >= self._blind_secs:
            self._doubted_until = link.heard_at + self._backlog_secs
        self._heard_at = link.heard_at
        if link.freshness is None:
            self._proven_at = link.heard_at
        elif now >= self.overdue_at or link.heard_at < self._doubted_until:
            link.freshness = link.freshness.cut_off(self._proven_at)
        else:
            self._proven_at = link.freshness.proven_at
