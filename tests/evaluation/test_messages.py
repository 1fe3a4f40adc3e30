"""The request reader agrees with Google's protobuf library, and refuses what is broken."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openfeature.schemas.protobuf.flagd.evaluation.v2.evaluation_pb2 import ResolveIntRequest

from relay.flags.flag import canonical
from relay.wire.evaluation import read_resolve
from relay.wire.protobuf import BadMessage

scalars = st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(
    scalars | st.just("long" * 50),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)
contexts = st.dictionaries(st.text(), values, max_size=4)


def request(key, context):
    return ResolveIntRequest(flag_key=key, context=context).SerializeToString()


@given(st.text(), contexts)
def test_reads_what_protobuf_wrote(key, context):
    unknown_fields = b"\x18\x81\x01\x25abcd\xa2\x06\x02hi"
    assert canonical(read_resolve(request(key, context) + unknown_fields)) == canonical(
        (key, context)
    )


def test_damage_anywhere_is_read_or_refused_and_a_cut_is_refused():
    whole = request("", {"user": {"ids": [1.5, None, True], "name": "Ann"}})
    for at in range(1, len(whole)):
        with pytest.raises(BadMessage):
            read_resolve(whole[:at])
        for byte in range(256):
            with contextlib.suppress(BadMessage):
                read_resolve(whole[:at] + bytes([byte]) + whole[at + 1 :])


def test_limits():
    with pytest.raises(BadMessage, match="more than 50000 fields"):
        read_resolve(request("flag", {"ids": [True] * 30_000}))
    with pytest.raises(BadMessage, match="not finite"):
        read_resolve(request("flag", {"n": float("nan")}))

    def nested(levels):
        message = ResolveIntRequest()
        inner = message.context
        for _ in range(levels - 1):
            inner = inner.fields["a"].struct_value
        inner["a"] = "end"
        return message.SerializeToString()

    assert read_resolve(nested(100))[1]
    with pytest.raises(BadMessage, match="nested more than 100"):
        read_resolve(nested(101))
