import pytest

from relay.flags.selector import MAX_LENGTH, BadSelector, Selector, UnknownFilter


@pytest.mark.parametrize(
    ("expression", "meaning"),
    [
        ("", Selector()),
        ("flagSetId=a", Selector(flag_set="a")),
        ("flagSetId=", Selector(flag_set="")),
        ("flagSetId= a ", Selector(flag_set=" a ")),
        ("flagSetId=a,source=b", Selector(flag_set="a,source=b")),
        ("source=./a=b.json", Selector(source="./a=b.json")),
        ("source=", Selector(source="")),
        ("flags.json", Selector(source="flags.json")),
        ("source=https://me:pw@host/f?token=1", Selector(source="https://host/f")),
    ],
)
def test_it_is_read_as_flagd_reads_it(expression, meaning):
    assert Selector.parse(expression) == meaning


@pytest.mark.parametrize("expression", ["bogus=1", "=x", "flagsetid=x", "http://me:pw@host/?a=b"])
def test_an_unknown_filter(expression):
    with pytest.raises(UnknownFilter, match="flagSetId= or source=") as refusal:
        Selector.parse(expression)
    assert "pw" not in str(refusal.value)


@pytest.mark.parametrize(
    "expression", ["a\n", "flagSetId=\0", "bogus=\x7f", "source=\udcff"], ids=ascii
)
def test_a_malformed_one(expression):
    with pytest.raises(BadSelector, match="control characters or is not UTF-8"):
        Selector.parse(expression)


def test_the_length_is_limited():
    assert Selector.parse("x" * MAX_LENGTH).source
    with pytest.raises(BadSelector, match="longer than 2048"):
        Selector.parse("x" * (MAX_LENGTH + 1))
