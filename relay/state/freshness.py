"""How old flags are, and the six states that follow from that. Pure: times are passed in.

    starting      no flags                                      not ready
    local         from a snapshot, this node's or one above it  ready
    bootstrap     from a signed export, likewise                ready
    live          changes are getting through                   ready
    stream_lost   they are not, and the age grows               ready
    too_old       any of those, past `ready_max_age_secs`       not ready

The state is never stored, so it cannot disagree with the source and age that a node reports.
"""

import math
from collections.abc import Sequence
from typing import Literal, Self

import msgspec

type Origin = Literal["stream", "local", "bootstrap"]
type Phase = Literal["starting", "local", "bootstrap", "live", "stream_lost", "too_old"]

ORIGINS: dict[str, Origin] = {"stream": "stream", "local": "local", "bootstrap": "bootstrap"}

OLDER_BY_SECS = 2  # Ages pass through whole seconds and network delay, so less than this is noise.


class Freshness(msgspec.Struct, frozen=True):
    """Times are on trio's clock. They leave the process only as durations."""

    origin: Origin
    stale_since: float | None
    """When the flags were last known current, or None while they are."""
    proven_at: float
    """The last proof that the whole way up to the backend was alive."""
    live: bool = False
    """Changes are getting through. A polled source is live, and yet has an age."""

    @classmethod
    def current(cls, now: float) -> Self:
        return cls("stream", None, now, live=True)

    @classmethod
    def aged(cls, origin: Origin, age: float, now: float, *, live: bool = False) -> Self:
        return cls(origin, now - age, now - age, live)

    def age(self, now: float) -> float:
        return 0.0 if self.stale_since is None else max(0.0, now - self.stale_since)

    def whole_age(self, now: float) -> int:
        """Rounded up, so that no hop loses a fraction and 0 always means current."""
        return math.ceil(self.age(now))

    def cut_off(self, since: float) -> Freshness:
        """No change has got through since then. An age that is already growing carries on."""
        if self.stale_since is not None:
            since = min(since, self.stale_since)
        return Freshness(self.origin, since, min(self.proven_at, since))

    def is_older_than(self, other: Freshness, now: float) -> bool:
        return self.age(now) > other.age(now) + OLDER_BY_SECS


def oldest(all_of: Sequence[Freshness]) -> Freshness:
    """What a node with several sources reports."""
    worst = min(all_of, key=lambda one: math.inf if one.stale_since is None else one.stale_since)
    proven_at = min(one.proven_at for one in all_of)
    return Freshness(worst.origin, worst.stale_since, proven_at, all(one.live for one in all_of))


def phase(freshness: Freshness | None, now: float, max_age_secs: float | None) -> Phase:
    if freshness is None:
        return "starting"
    if max_age_secs is not None and freshness.age(now) > max_age_secs:
        return "too_old"
    if freshness.origin != "stream":
        return freshness.origin
    return "live" if freshness.live else "stream_lost"


def is_ready(state: Phase) -> bool:
    """Readiness follows the flags, not the stream."""
    return state not in ("starting", "too_old")
