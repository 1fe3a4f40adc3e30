"""The messages with which replicas share their operator store."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec

from relay.flags.flag import canonical
from relay.flags.records import Record
from relay.wire.generated.relay import v1
from relay.wire.protobuf import BadMessage

FOLLOW_STORE = "/relay.v1.Peers/FollowStore"
CONFIRM = "/relay.v1.Peers/Confirm"

_RECORDS_PER_PART = 16
MAX_PART_BYTES = (_RECORDS_PER_PART + 1) << 20  # A record came in a request body of up to 1 MiB.

CAUGHT_UP = bytes(v1.StorePart(caught_up=True))


def store_parts(records: Iterable[Record], emergency_clears: Iterable[Record]) -> Iterator[bytes]:
    for batch in itertools.batched(records, _RECORDS_PER_PART, strict=False):
        yield bytes(v1.StorePart(records=canonical(batch)))
    for batch in itertools.batched(emergency_clears, _RECORDS_PER_PART, strict=False):
        yield bytes(v1.StorePart(emergency_clears=canonical(batch)))


def read_records(json: bytes) -> list[Record]:
    return read_json(json, list[Record]) if json else []


def read_json[T](json: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(json, type=shape)
    except (ValueError, RecursionError) as error:
        raise BadMessage(f"a replica's message is unreadable: {error}") from None
