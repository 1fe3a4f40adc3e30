"""The headers of our protocols, over HTTP and gRPC alike. Most say how old flags are."""

import math
import re
from collections.abc import Mapping

from relay.state.freshness import ORIGINS, Freshness

SELECTOR = "flagd-selector"
SOURCE = "FluxGate-Config-Source"
AGE = "FluxGate-Config-Age"

# A node that polls another says who it is, and is told what relay.v1 would tell it.
NODE = "Relay-Node"
PATH = "Relay-Path"
LIVE = "Relay-Live"

USER = "relay-user"
"""Who is at the keyboard, by the caller's own word. It goes in the audit log beside the client."""

MAX_SECS = 10**10  # Three centuries, which every hop can still add to and pass on.
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")


def selecting(selector: str) -> dict[str, str]:
    """The header for a selector, if one can hold it as it is. The request's body has it too."""
    fits = (
        selector and selector.isascii() and selector.isprintable() and selector == selector.strip()
    )
    return {SELECTOR: selector} if fits else {}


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
