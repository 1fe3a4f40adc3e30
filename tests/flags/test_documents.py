"""What is made of a flagd document on entry, and what is refused."""

import json

import pytest

from relay.flags.document import MAX_BYTES, DocumentReader
from relay.flags.errors import BadDocument, BadFlag
from relay.flags.flag import digest
from relay.flags.pages import PagedDocument
from tests.support.changes import diff
from tests.support.nodes import flag, in_set


def text(flags, **more):
    return json.dumps({"flags": flags, **more}).encode()


def read(data, max_bytes=MAX_BYTES):
    return {each.id: each for each in DocumentReader("test", max_bytes).read_strictly(data)}


def only(definition, evaluators=None, **more):
    [each] = read(text({"f": definition}, **{"$evaluators": evaluators}, **more)).values()
    return json.loads(each.json)


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def ref(name):
    return {"$ref": name}


def bomb(levels):
    """Evaluators of which "e0" comes to 2 ** levels rules."""
    doubling = {f"e{n}": [ref(f"e{n + 1}")] * 2 for n in range(levels)}
    return {"$evaluators": doubling | {f"e{levels}": {"fractional": [["on", 1.0]]}}}


def test_output_is_compact_and_sorted_whatever_the_input():
    one = b'{"flags": {"b": %b, "a": %b}}' % ((json.dumps(flag(), indent=2).encode(),) * 2)
    other = text([{"key": key} | dict(reversed(flag().items())) for key in "ab"])
    each = b'{"defaultVariant":"on","source":"test","state":"ENABLED","variants":%b}' % (
        b'{"off":false,"on":true}'
    )
    expected = b'{"flags":{"a":%b,"b":%b}}' % (each, each)
    assert (
        PagedDocument(read(one).values()).write()
        == PagedDocument(read(other).values()).write()
        == expected
    )


def test_only_what_every_provider_accepts_is_kept():
    metadata = {"s": "x", "n": 1.5, "b": False, "list": [], "object": {}, "null": None, "": 1}
    given = flag(None, state="disabled", description="x", key="k", targeting=None)
    assert only(given | {"metadata": metadata}) == {
        "state": "DISABLED",
        "defaultVariant": "",
        "variants": {"on": True, "off": False},
        "source": "test",
        "metadata": {"s": "x", "n": 1.5, "b": False},
    }


def test_numbers_keep_their_value_and_kind():
    variants = {"float": 1.0, "big": 2**70 + 1, "int": 1, "small": 5e-324}
    [each] = read(text({"f": flag("int", variants=variants)})).values()
    assert b'{"big":1180591620717411303425,"float":1.0,"int":1,"small":5e-324}' in each.json


def test_whole_weights_become_integers_only_in_fractional_rules():
    split = {"fractional": [ref("bucket"), ["off", 0.5]]}
    given = flag(targeting={"if": [ref("bucket"), split]}, variants={"on": split})
    definition = only(given, {"bucket": ["on", 50.0]})
    assert json.dumps(definition["targeting"]["if"]) == (
        '[["on", 50.0], {"fractional": [["on", 50], ["off", 0.5]]}]'
    )
    assert "50.0" in json.dumps(definition["variants"])


def test_document_metadata_lies_under_each_flags_own():
    flags = read(text({"a": flag(), "b": in_set("own")}, metadata={"flagSetId": "all", "v": 1}))
    assert {flag_id: each.definition()["metadata"] for flag_id, each in flags.items()} == {
        ("all", "a"): {"flagSetId": "all", "v": 1},
        ("own", "b"): {"flagSetId": "own", "v": 1},
    }


def test_an_array_holds_one_key_in_two_sets_and_the_last_duplicate_wins():
    items = [in_set("a", "on", key="k"), in_set("b", "on", key="k"), in_set("a", "off", key="k")]
    flags = read(text(items))
    assert {flag_id: each.definition()["defaultVariant"] for flag_id, each in flags.items()} == {
        ("a", "k"): "off",
        ("b", "k"): "on",
    }


def test_refs_are_inlined_in_any_order_and_an_unknown_one_stays():
    evaluators = {"outer": {"or": [ref("inner"), ref("missing")]}, "inner": {"==": ["é", 1]}}
    expected = {"or": [{"==": ["é", 1]}, ref("missing")]}
    assert only(flag(targeting=ref("outer")), evaluators)["targeting"] == expected


def test_a_ref_is_found_behind_an_escape_and_as_a_whole_flag():
    data = text({"f": ref("whole")}, **{"$evaluators": {"whole": in_set("a")}})
    assert list(read(data.replace(b"$ref", b"\\u0024ref"))) == [("a", "f")]


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("flags.json", "flags.json"),
        ("https://user:p@ss@host/flags?token=secret#part", "https://host/flags"),
        (
            "http://host/v1/flags?sig=1&selector=flagSetId=a",
            "http://host/v1/flags?selector=flagSetId=a",
        ),
        ("", "test"),
        (7, "test"),
    ],
)
def test_a_source_passes_through_less_its_credentials(given, kept):
    assert only(flag(source=given))["source"] == kept


@pytest.mark.parametrize("given", ["", "#://"])
def test_no_flag_is_left_without_a_source(given):
    assert only(flag(source=given))["source"] == "test"


def test_a_byte_order_mark_and_crlf_change_nothing():
    plain = json.dumps({"flags": {"f": flag()}}, indent=2).encode()
    assert read(b"\xef\xbb\xbf" + plain.replace(b"\n", b"\r\n")) == read(plain)


@pytest.mark.parametrize("data", [b'{"flags":{}}', b'{"flags":[],"metadata":null,"other":1}'])
def test_an_honest_empty_set(data):
    assert PagedDocument(read(data).values()).write() == b'{"flags":{}}'


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b" \r\n", "it is empty"),
        (b"{}", "missing required field `flags`"),
        (b"null", "not a flagd document"),
        (b'{"flags": null}', "not a flagd document"),
        (b'{"flags": {"a": {"state"', "truncated"),
        (b'{"flags": {\n  "a": {},\n}}', r"\(line 3, column \d\)"),
        (b'{"flags": [{"state": "ENABLED"}]}', 'item 1 of "flags"'),
        (b'{"flags": {"\xff": {}}}', "UTF-8"),
        (b'{"flags": {"a": ' + b"[" * 1_000_000, "nested more than 100"),
        (text({}, **{"$evaluators": {"a": [ref("b")], "b": ref("a")}}), "cycle: a -> b -> a"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unreadable_document_is_refused_whole(data, cause):
    with pytest.raises(BadDocument, match=cause):
        read(data)


@pytest.mark.parametrize(
    ("definition", "cause"),
    [
        (in_set("s", state="ON"), "ENABLED or DISABLED, not 'ON'"),
        (in_set("s", state=None), "it has no state"),
        (in_set("s", variants={}), "no variants"),
        (in_set("s", "onn"), "'onn' is not among 'on', 'off'"),
        (in_set("s", True), "a name in quotes, not true"),
        (in_set("s", targeting=ref("loop")), "cycle: loop -> loop"),
    ],
)
def test_a_bad_flag_refuses_a_file_but_only_itself_from_the_network(definition, cause):
    data = text({"bad": definition, "good": flag()}, **{"$evaluators": {"loop": ref("loop")}})
    with pytest.raises(BadDocument, match=f"flag 'bad' in set 's': .*{cause}"):
        read(data)
    bad, good = DocumentReader("test").read(data)
    assert isinstance(bad, BadFlag) and (bad.id, good.id) == (("s", "bad"), ("", "good"))


@pytest.mark.parametrize("through_a_ref", [False, True])
def test_nesting_is_limited_to_100_levels(through_a_ref):
    def with_depth(levels):
        rule = nested(levels - 3)  # The document, its flags and the definition.
        return (
            only(flag(targeting=ref("r")), {"r": rule})
            if through_a_ref
            else only(flag(targeting=rule))
        )

    assert with_depth(100)["targeting"] == nested(97)
    with pytest.raises(BadDocument, match="nested more than 100 levels"):
        with_depth(101)


def test_a_document_is_limited_to_64_mib():
    data = text({"f": flag()}).ljust(64 << 20)
    assert len(read(data)) == 1
    with pytest.raises(BadDocument, match="limit of 67108864 bytes"):
        read(data + b" ")


def test_the_limit_also_holds_after_inlining():
    data = text({key: flag(targeting=ref("e0")) for key in "ab"}, **bomb(8))
    size = sum(len(each.key) + len(each.json) for each in read(data).values())
    assert len(read(data, size)) == 2
    with pytest.raises(BadDocument, match="limit"):
        read(data, size - 1)


def test_a_bomb_is_refused_without_being_built():
    with pytest.raises(BadDocument, match="limit"):
        read(text({"f": flag(targeting=ref("e0"))}, **bomb(90)))


def test_a_bomb_within_the_limit_is_not_spelt_out_for_an_error():
    flags = {str(n): flag(state=ref("e0")) for n in range(2000)}
    faults = list(DocumentReader("test").read(text(flags, **bomb(20))))
    assert len(faults) == 2000 and str(faults[-1]).endswith("not a list")


def test_refused_flags_count_against_the_limit():
    with pytest.raises(BadDocument, match="limit"):
        list(DocumentReader("test", 100_000).read(text(dict.fromkeys(map(str, range(1000)), 0))))


def test_an_evaluator_or_metadata_change_is_just_upserts():
    reader = DocumentReader("test")

    def version(rule, **metadata):
        flags = {"uses": flag(targeting=ref("r")), "plain": flag(metadata={"v": 0})}
        data = text(flags, metadata=metadata, **{"$evaluators": {"r": rule}})
        return {each.id: each for each in reader.read(data)}

    first, second, third = version("on", v=1), version("off", v=1), version("off", v=True)
    assert list(diff(first, second)) == list(diff(second, third)) == [("", "uses")]
    assert diff(third, version("off", v=True)) == {}


def test_the_digest_ignores_order_and_nothing_else():
    def digest_of(flags):
        return digest(each.fingerprint for each in read(text(flags)).values())

    on, off = flag("on"), flag("off")
    assert digest_of({"a": on, "b": off}) == digest_of({"b": off, "a": on})
    others = [{"a": on, "b": off}, {"a": off, "b": on}, {"a": on}, {"a": in_set("s")}, {}]
    assert len(set(map(digest_of, others))) == len(others)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("targetting", "targeting"),
        ("Targeting", "targeting"),
        ("defaultvariant", "defaultVariant"),
        ("default_variant", "defaultVariant"),
        ("metdata", "metadata"),
    ],
)
def test_a_misspelt_member_is_refused_and_not_dropped(given, meant):
    with pytest.raises(BadDocument, match=f"'{given}', which should be '{meant}'"):
        only({"state": "ENABLED", "variants": {"on": True}, given: "on"})


def test_members_of_someones_own_are_dropped():
    own = ["description", "targets", "targetingKey", "defaultValue", "meta", "sources", "tags"]
    own += ["_targeting", "//targeting", "x-targeting", "retargeting", ""]
    bare = {"state": "ENABLED", "variants": {"on": True}}
    assert only(bare | dict.fromkeys(own, "x")) == only(bare)
