"""YAML is read as version 1.2, and only as far as JSON can say it."""

import json

import pytest

from relay.flags.errors import BadDocument
from relay.flags.yaml import yaml_to_json


def read(text, max_bytes=1 << 20):
    return json.loads(yaml_to_json(text if isinstance(text, bytes) else text.encode(), max_bytes))


@pytest.mark.parametrize(
    "text", ["on", "off", "Yes", "no", "y", "2027-01-05", "12:30", "1_000", "1.2.3", "0b1", "tRue"]
)
def test_what_version_1_1_would_convert_stays_text(text):
    assert read(f"v: {text}") == {"v": text}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("true", True),
        ("FALSE", False),
        ("~", None),
        ("", None),
        ("010", 10),
        ("0o10", 8),
        ("0x1F", 31),
        ("1.0", 1.0),
        ("1e3", 1000.0),
        (str(2**70), 2**70),
        ("'true'", "true"),
        ("!!str 1", "1"),
        ("!!float 1", 1.0),
        ("|-\n  1", "1"),
    ],
)
def test_the_core_schema(text, value):
    assert repr(read(f"v: {text}")["v"]) == repr(value)


def test_every_key_is_text():
    keys = ["404", "1.10", "true", "null", "2027-01-05", "12e4567", ".inf"]
    assert list(read("".join(f"{key}: 0\n" for key in keys))) == keys


def test_aliases_and_merges():
    text = "a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}\nd: {'<<': *a}"
    assert read(text)["c"] == {"x": 3, "y": 1, "z": 2}
    assert read(text)["d"] == {"<<": {"x": 1, "y": 1}}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(encoding):
    assert read("---\r\né: |\r\n  x\r\n...\r\n".encode(encoding)) == {"é": "x\n"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\na: 2", "line 2: the key 'a' is given twice"),
        ("a: *b", "line 1: the alias"),
        ("a: &a [*a]", "the alias"),
        ("a: .nan", "JSON has no number"),
        ("a: 1e999", "JSON has no number"),
        ("a: " + "9" * 5000, "JSON has no number"),
        ("a: 0x" + "f" * 5000, "JSON has no number"),
        ("[a]: 1", "a key must be text"),
        ("<<: 1", "only mappings"),
        ("a: 1\n---\nb: 2", "more than one"),
        ("a: [1", "not valid YAML"),
        ("a:\n\tb: 1", "not valid YAML.*line 2"),
        (b"a: \xff", "not valid YAML"),
        ("a: !%C0%80 x", "not valid YAML"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_refused(text, cause):
    with pytest.raises(BadDocument, match=cause):
        read(text)


def test_nesting_is_limited_to_100_levels():
    assert read("[" * 100 + "]" * 100)
    with pytest.raises(BadDocument, match="nested more than 100"):
        read("[" * 101 + "]" * 101)


def test_an_alias_bomb_is_refused_without_being_built():
    doubling = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(90))
    with pytest.raises(BadDocument, match="limit of 67108864 bytes"):
        read("a0: &a0 x\n" + doubling, 64 << 20)
