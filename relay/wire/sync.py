"""flagd.sync.v1's messages.

Protobuf messages concatenate, so all that subscribers have in common is encoded once, and a
stream's own revision is a few bytes put after it.
"""

import functools
from typing import Any

import msgspec

from relay.flags.flag import Changes
from relay.wire.generated.flagd.sync.v1 import FlagOp, FlagOpOp, SyncFlagsResponse
from relay.wire.generated.google.protobuf import Struct
from relay.wire.protobuf import BadMessage

SERVICE = "flagd.sync.v1.FlagSyncService"
SYNC_FLAGS = f"/{SERVICE}/SyncFlags"
FETCH_ALL_FLAGS = f"/{SERVICE}/FetchAllFlags"
GET_METADATA = f"/{SERVICE}/GetMetadata"


def snapshot_message(document: bytes) -> bytes:
    return bytes(SyncFlagsResponse(flag_configuration=document.decode()))


def delta_message(changes: Changes) -> bytes:
    ops = [
        FlagOp(
            op=FlagOpOp.UPSERT if flag else FlagOpOp.DELETE,
            flag_key=key,
            flag_set_id=flag_set or None,
            flag_json=flag.json.decode() if flag else "",
        )
        for (flag_set, key), flag in changes.items()
    ]
    return bytes(SyncFlagsResponse(is_delta=True, flag_ops=ops))


@functools.lru_cache(maxsize=2)
def context_field(context: bytes) -> bytes:
    return bytes(SyncFlagsResponse(sync_context=to_struct(context)))


@functools.lru_cache(maxsize=4096)
def revision_field(revision: int) -> bytes:
    return bytes(SyncFlagsResponse(revision=revision))


def to_struct(context: bytes) -> Struct:
    return Struct.from_dict(msgspec.json.decode(context))


def from_struct(struct: Struct) -> dict[str, Any]:
    try:
        return dict(struct.to_dict())
    except ValueError, AttributeError:
        raise BadMessage("the sync context has a value of no kind") from None
