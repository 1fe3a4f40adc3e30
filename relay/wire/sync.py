"""flagd.sync.v1's messages.

Protobuf messages concatenate, so all that subscribers have in common is encoded once, and a
stream's own revision is a few bytes put after it.
"""

import functools
import struct
from typing import Any

import msgspec
from betterproto2 import encode_varint

from relay.flags.errors import MAX_DEPTH
from relay.flags.flag import Changes, canonical
from relay.flags.rules import Evaluators
from relay.wire.generated.flagd.sync.v1 import (
    FlagOp,
    FlagOpOp,
    GetMetadataResponse,
    SyncFlagsResponse,
)
from relay.wire.generated.google.protobuf import Struct
from relay.wire.protobuf import BadMessage, delimited

SERVICE = "flagd.sync.v1.FlagSyncService"
SYNC_FLAGS = f"/{SERVICE}/SyncFlags"
FETCH_ALL_FLAGS = f"/{SERVICE}/FetchAllFlags"
GET_METADATA = f"/{SERVICE}/GetMetadata"

_IS_DELTA = bytes(SyncFlagsResponse(is_delta=True))
_UPSERT, _DELETE = bytes(FlagOp(op=FlagOpOp.UPSERT)), bytes(FlagOp(op=FlagOpOp.DELETE))
_FLAG_KEY, _FLAG_SET_ID, _FLAG_JSON, _FLAG_OPS = 0x12, 0x1A, 0x22, 0x22  # Their tags.


def snapshot_message(document: bytes) -> tuple[bytes, bytes]:
    """Field 1's header, then the document itself, which HTTP serves too and so is held once.

    FetchAllFlags has the document in the same field, so this is its whole answer as well.
    """
    return b"\x0a" + encode_varint(len(document)), document


def delta_message(changes: Changes) -> bytes:
    fields = [_IS_DELTA]
    for (flag_set, key), flag in changes.items():
        op = (_UPSERT if flag else _DELETE) + delimited(_FLAG_KEY, key.encode())
        if flag_set:
            op += delimited(_FLAG_SET_ID, flag_set.encode())
        if flag:
            op += delimited(_FLAG_JSON, flag.json)
        fields.append(delimited(_FLAG_OPS, op))
    return b"".join(fields)


@functools.lru_cache(maxsize=2)
def context_field(context: bytes) -> bytes:
    return bytes(SyncFlagsResponse(sync_context=to_struct(context)))


@functools.lru_cache(maxsize=2)
def metadata_message(context: bytes) -> bytes:
    return bytes(GetMetadataResponse(to_struct(context)))


@functools.lru_cache(maxsize=4096)
def revision_field(revision: int) -> bytes:
    return bytes(SyncFlagsResponse(revision=revision))


def to_struct(context: bytes) -> Struct:
    return Struct.from_dict(msgspec.json.decode(context))


def from_struct(context: Struct) -> dict[str, Any]:
    try:
        return checked_context(dict(context.to_dict()))
    except (ValueError, AttributeError, RuntimeError) as error:
        raise BadMessage(f"the sync context is unreadable: {error}") from None


def checked_context(context: dict[str, Any]) -> dict[str, Any]:
    """Raises ValueError unless it can be sent on, so that it fails one link and no subscriber."""
    Evaluators({}).inline(context, MAX_DEPTH)  # For its check of depth.
    try:
        bytes(to_struct(canonical(context)))
    except OverflowError, struct.error:
        raise ValueError("the context holds a number that is too large") from None
    return context
