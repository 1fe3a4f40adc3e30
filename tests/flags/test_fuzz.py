"""Whatever a parser is given, it returns something sound or raises its own error."""

import json
from contextlib import suppress

import pytest
import yaml
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st
from openfeature.contrib.tools.flagd.core.model.flag import Flag as ProvidersFlag

from relay.flags.document import DocumentReader
from relay.flags.doubts import doubts_about
from relay.flags.entries import read_entries, write_entries
from relay.flags.errors import BadDocument
from relay.flags.flag import Flag, canonical
from relay.flags.names import without_credentials
from relay.flags.pages import PagedDocument
from relay.flags.selector import BadSelector, Selector
from relay.flags.yaml import yaml_to_json
from relay.wire import protobuf, sync
from relay.wire.generated.flagd.sync import v1 as sync_v1
from relay.wire.generated.relay import v1 as relay_v1
from relay.wire.protobuf import BadMessage, parse
from tests.support.backend import delete, delta, snapshot, upsert
from tests.support.damage import damaged
from tests.support.nodes import flag, in_set
from tests.support.schema import pb

words = st.sampled_from(
    ["$ref", "r", "s", "state", "enabled", "variants", "on", "fractional", "metadata", "flagSetId"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | words | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)
fields = st.sampled_from(["state", "variants", "defaultVariant", "targeting", "metadata", "source"])
definitions = st.dictionaries(fields | words, values, max_size=2).map(lambda odd: flag() | odd)
documents = st.fixed_dictionaries(
    {"flags": st.dictionaries(st.text(max_size=2), definitions | values, max_size=3)},
    optional={"$evaluators": st.dictionaries(words, values, max_size=3), "metadata": values},
)

SAMPLE = {
    "flags": {"a": in_set("s", targeting={"$ref": "r"}), "é": flag(source="http://u:p@h/?t=1")},
    "$evaluators": {"r": {"fractional": [["on", 50.0], ["off", 1e2]]}},
    "metadata": {"v": 1},
}
YAML_SAMPLE = rb"""
a: &a {x: 0x1F, 'y': [1.5, ~]}
b:
  <<: *a
  z: !!str |
    text
  ? k
  : "\u00e9"
"""


def check_document(data):
    with suppress(BadDocument):
        flags = [each for each in DocumentReader("test").read(data) if isinstance(each, Flag)]
        for each in flags:
            ProvidersFlag.from_dict(each.key, json.loads(each.json))
            assert all(doubt.startswith("flag ") for doubt in doubts_about(each))
        # The next node must make the same bytes of them, by either protocol.
        again = DocumentReader("next")
        assert {each.key: each for each in again.read(PagedDocument(flags).write())} == {
            each.key: each for each in flags
        }
        parts = write_entries({each.id: each for each in flags}, part_bytes=200)
        entries = [entry for part in parts for entry in read_entries(part)]
        assert [again.read_flag(key, data, name) for (name, key), data in entries] == flags


@settings(max_examples=300)
@given(documents)
def test_odd_documents(document):
    check_document(json.dumps(document).encode())


def test_damaged_documents():
    for data in damaged(json.dumps(SAMPLE, ensure_ascii=False).encode(), 5000):
        check_document(data)


def test_damaged_yaml():
    for data in damaged(YAML_SAMPLE, 5000):
        with suppress(BadDocument):
            json.loads(yaml_to_json(data, 1 << 20) or b"null")


@given(documents)
def test_yaml_says_what_the_same_json_says(document):
    for text in (yaml.safe_dump(document, canonical=True), json.dumps(document, ensure_ascii=True)):
        if "\\ud" not in text:  # JSON's surrogate pairs are not YAML.
            assert canonical(json.loads(yaml_to_json(text.encode(), 1 << 20))) == canonical(
                document
            )


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([*"=/@?#&:a\n\udc80", "://", "source=", "flagSetId=", "selector="]))
)
def test_selectors(pieces):
    with suppress(BadSelector):
        if source := Selector.parse("".join(pieces)).source:
            assert without_credentials(source) == source  # So it selects the same at every depth.


CONTEXT = {"s": "x", "n": 1.5, "list": [None, True, {"deep": []}]}
MESSAGES = [
    (
        sync_v1.SyncFlagsRequest,
        pb.SyncFlagsRequest(provider_id="é", selector="a", supports_deltas=True),
    ),
    (sync_v1.SyncFlagsResponse, snapshot({}, revision=2**64 - 1, context=CONTEXT)),
    (sync_v1.SyncFlagsResponse, delta(upsert("a", "{}", "s"), delete("b"), revision=2)),
    (relay_v1.FromChild, pb.FromChild(hello={"name": "n", "digest": b"1"}, applied_revision=300)),
    (relay_v1.FromParent, pb.FromParent(age={"age_secs": 1}, lineage={"path": ["a", "b"]})),
]


@pytest.mark.parametrize(("kind", "sample"), MESSAGES, ids=range(len(MESSAGES)))
def test_protobuf_that_we_accept_is_accepted_by_googles_parser_too(kind, sample):
    whole = sample.SerializeToString(deterministic=True)
    assert sample.FromString(bytes(parse(kind, whole))) == sample
    for data in damaged(whole, 2000):
        try:
            ours = parse(kind, data)
            if context := getattr(ours, "sync_context", None):
                sync.context_field(canonical(sync.from_struct(context)))
        except BadMessage:
            continue
        try:
            theirs = sample.FromString(data)
        except DecodeError:
            pytest.fail(f"only we accept {data!r}")
        for field, value in theirs.ListFields():
            if isinstance(value, str | bytes | int):
                assert getattr(ours, field.name) == value


@given(st.dictionaries(st.tuples(st.text(), st.text(min_size=1)), st.none() | st.integers(1, 300)))
def test_a_delta_is_what_googles_protobuf_would_write(sizes):
    changes = {
        at: None if size is None else Flag.encoded(at, "", b"1" * size)
        for at, size in sizes.items()
    }
    ops = [
        {
            "op": sync_v1.FlagOpOp.UPSERT if each else sync_v1.FlagOpOp.DELETE,
            "flag_key": key,
            "flag_set_id": flag_set or None,
            "flag_json": each and each.json,
        }
        for (flag_set, key), each in changes.items()
    ]
    expected = pb.SyncFlagsResponse(is_delta=True, flag_ops=ops).SerializeToString()
    assert sync.delta_message(changes) == expected


def test_protobuf_skips_unknown_fields():
    unknown = b"\xf8\x01\x05" + b"\xfa\x01\x01x" + b"\xfd\x011234" + b"\xf9\x0112345678"
    assert parse(sync_v1.SyncFlagsRequest, unknown + b"\x12\x01a" + unknown).selector == "a"


def test_a_protobuf_list_is_limited(monkeypatch):
    monkeypatch.setattr(protobuf, "MAX_ITEMS", 100)
    assert len(parse(sync_v1.SyncFlagsResponse, b"\x22\x00" * 100).flag_ops) == 100
    with pytest.raises(BadMessage, match="more than 100 items"):
        parse(sync_v1.SyncFlagsResponse, b"\x22\x00" * 101)


def test_a_context_is_limited_to_100_levels():
    def sent(levels):
        context = b'{"a":' * levels + b"1" + b"}" * levels
        message = parse(sync_v1.SyncFlagsResponse, sync.context_field(context))
        return canonical(sync.from_struct(message.sync_context))

    assert sent(100).count(b"{") == 100
    for levels in (101, 120):
        with pytest.raises(BadMessage, match="nested"):
            sent(levels)
