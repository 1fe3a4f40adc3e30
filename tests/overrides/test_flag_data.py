"""Reading Vespa flag data, and writing it back."""

import json

import pytest

from relay.flags.flag import canonical
from relay.flags.vespa import BadFlagData, encode_flag_list, parse_flag_data, parse_flag_list
from tests.support.overrides import data


def when(**condition):
    return {"id": "a", "rules": [{"conditions": [{"dimension": "d"} | condition], "value": 1}]}


def test_it_is_written_back_as_vespa_writes_it():
    given = b"""{"attributes": {"zone": "eu"}, "id": "a", "rules": [
        {"value": false, "conditions": [
            {"values": ["h1"], "dimension": "hostname", "type": "WhiteList"},
            {"predicate": ">=  8.1 ", "dimension": "vespa-version", "type": "relational"}]},
        {"conditions": [], "value": null}]}"""
    assert canonical(parse_flag_data(given)) == (
        b'{"id":"a","rules":[{"conditions":['
        b'{"type":"whitelist","dimension":"hostname","values":["h1"]},'
        b'{"type":"relational","dimension":"vespa-version","predicate":">=  8.1 "}],'
        b'"value":false},{}],"attributes":{"zone":"eu"}}'
    )


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (b"", "No content to map due to end-of-input"),
        (b"null", "Expected `object`"),
        (b'{"id": "a"', "truncated"),
        (b'{"id": "\xff"}', "not UTF-8"),
        (b'{"id":"a","rules":[{"value":' + b"[" * 99_999, "nested more than"),
        (b'{"id":"a","rules":[{"value":' + b"[" * 91 + b"]" * 91 + b"}]}", "nested more than"),
        ({"rules": []}, "Flag ID missing"),
        ({"id": "a", "rules": [{"condtions": [], "value": 1}]}, "unknown field `condtions`"),
        ({"id": "a", "rules": [{"value": 1}, {"value": "1"}]}, "mix types: NUMBER, STRING"),
        ({"id": "a", "rules": [{"value": {"n": 2**53 + 1}}]}, "would round"),
        ({"id": "a", "expiresAt": "2030-01-01T00:00:00"}, "timezone"),
        ({"id": "a", "expiresAt": "9999-12-31T23:59:59-10:00"}, "out of range"),
        ({"id": "a", "attributes": {"": "x"}}, "not an attribute's name"),
        (when(type="greylist"), "not whitelist, blacklist or relational"),
        (when(type="whitelist", predicate="> 1"), "not a predicate"),
        (when(type="whitelist", values=[1]), "Expected `str`"),
        (when(type="whitelist", dimension="k8s\\.zone"), "not an attribute's name"),
        (when(type="relational", predicate="> 1", values=["1"]), "not values"),
        (when(type="relational"), "a predicate starts with"),
        (when(type="relational", predicate="= 1"), "a predicate starts with"),
        (when(type="relational", predicate=" > 1"), "a predicate starts with"),
        (when(type="relational", predicate="> 8.1.2.rc1"), "semantic versions"),
        (when(type="relational", predicate="> 8.1.2-" + "a" * 300), "semantic versions"),
        (when(type="relational", predicate="> 8" + " " * 900_000 + "x"), "semantic versions"),
    ],
    ids=lambda given: str(given)[:40],
)
def test_a_refusal_names_the_cause(given, cause):
    with pytest.raises(BadFlagData, match=cause):
        parse_flag_data(given if isinstance(given, bytes) else json.dumps(given).encode())


def test_values_that_python_holds_equal_differ():
    assert data(value=True) != data(value=1) != data(value=1.0) == data(value=1.0)


def test_a_list_holds_a_key_once_for_each_set():
    listed = encode_flag_list([data(flagSetId="b"), data(), data(flagSetId="")])
    assert list(parse_flag_list(listed)) == [(s, "checkout") for s in (None, "", "b")]
    with pytest.raises(BadFlagData, match="'checkout' is listed twice"):
        parse_flag_list(encode_flag_list([data(), data()]))


def test_a_file_saved_on_windows_reads_the_same():
    saved = b'\xef\xbb\xbf{"flags": [\r\n{"id": "checkout", "rules": [{"value": false}]}\r\n]}\r\n'
    assert parse_flag_list(saved) == {(None, "checkout"): data()}
