"""Overrides as they travel inside relay.v1: JSON that later releases may add members to.

Members are added beside `data`, never inside it, where ignoring one could widen a rule.
"""

import time
from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from relay.flags.flag import canonical
from relay.flags.records import LAST_INSTANT, Instant, Published

ROOT = "/flags/v1"
"""Of the operator's API, which speaks Vespa's flag data as it is."""

# Less than this is more likely the message's time in transit than a difference between clocks.
_LEAST_SKEW_SECS = 1.0


class _Message(msgspec.Struct):
    now: Instant
    """The sender's clock, which its deadlines are set by."""
    overrides: list[Published]


def encode_overrides(records: Iterable[Published]) -> bytes:
    """The result holds the time, so send it now or not at all."""
    return canonical(_Message(time.time(), list(records)))


def decode_overrides(data: bytes) -> list[Published]:
    """Deadlines come out by this node's clock. Raises ValueError if `data` is unreadable."""
    try:
        message = msgspec.json.decode(data, type=_Message)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"unreadable overrides: {error}") from error
    skew = time.time() - message.now
    if abs(skew) < _LEAST_SKEW_SECS:
        return message.overrides
    return [_shifted(published, skew) for published in message.overrides]


def _shifted(published: Published, secs: float) -> Published:
    layers = tuple(
        layer if layer.deadline is None else replace(layer, deadline=_moved(layer.deadline, secs))
        for layer in published.layers
    )
    return replace(published, layers=layers)


def _moved(instant: float, secs: float) -> float:
    return min(max(instant + secs, 0), LAST_INSTANT)
