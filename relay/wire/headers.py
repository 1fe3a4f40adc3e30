"""The headers that say where flags came from and how old they are, over HTTP and gRPC alike."""

import math
import re
from collections.abc import Mapping

from relay.state.freshness import ORIGINS, Freshness

SOURCE = "FluxGate-Config-Source"
AGE = "FluxGate-Config-Age"

# A node that polls another says who it is, and is told what relay.v1 would tell it.
NODE = "Relay-Node"
PATH = "Relay-Path"
LIVE = "Relay-Live"

MAX_SECS = 10**10  # Three centuries, which every hop can still add to and pass on.
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")


def freshness_headers(freshness: Freshness, now: float) -> list[tuple[str, str]]:
    return [(SOURCE, freshness.origin), (AGE, str(freshness.whole_age(now)))]


def read_freshness(headers: Mapping[str, str], now: float) -> Freshness:
    """What a reply claims. A backend that claims nothing is the source of truth, so is current."""
    origin = ORIGINS.get(headers.get(SOURCE.lower(), ""), "stream")
    age = read_seconds(headers.get(AGE.lower(), ""))
    if not age and origin == "stream":
        return Freshness.current(now)
    return Freshness.aged(origin, age, now, live=headers.get(LIVE.lower()) == "true")


def read_seconds(text: str) -> int:
    """Never less than was said: a fraction is rounded up, and of repeats the greatest counts."""
    numbers = (float(item) for item in text.split(",") if _NUMBER.fullmatch(item.strip()))
    return math.ceil(min(max(numbers, default=0), MAX_SECS))
