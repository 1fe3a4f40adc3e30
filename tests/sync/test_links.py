"""A link that is given snapshot after snapshot holds the last, and knows what has changed."""

import json
import random

import pytest

from relay.flags.document import DocumentReader, size_of
from relay.flags.errors import BadDocument
from relay.flags.flag import Flag
from relay.flags.names import source_hash
from relay.state.meters import Meters
from relay.upstream.link import Link, gather
from tests.support.nodes import flag, in_set


def random_document(rng):
    def definition(flag_set):
        return in_set(flag_set) | {"defaultVariant": rng.choice(["on", "on", "off", "typo"])}

    if rng.random() < 0.5:
        flags = {key: definition(rng.choice("xy")) for key in rng.sample("abcd", rng.randrange(5))}
    else:
        ids = rng.sample([(name, key) for name in "xy" for key in "abc"], rng.randrange(7))
        flags = [{"key": key, **definition(name)} for name, key in ids]
    return json.dumps({"flags": flags, "metadata": {"turn": rng.random() < 0.1}})


async def test_it_holds_what_a_new_link_would_and_marks_every_difference():
    rng, reader = random.Random(1), DocumentReader("source")
    link = Link(0, "link", 1 << 20, Meters())
    for _ in range(500):
        document, before, link.dirty = random_document(rng), dict(link.flags), set()
        link.replace(await gather(reader.read(document)))

        fresh = await gather(DocumentReader("source").read(document))
        assert link.flags == {at: each for at, each in fresh.items() if isinstance(each, Flag)}
        assert link.refused.keys() == fresh.keys() - link.flags.keys()
        assert link.dirty >= {at for at, _ in before.items() ^ link.flags.items()}
        assert link._size == sum(map(size_of, fresh.values()))


async def test_one_edit_marks_one_flag_and_a_refused_snapshot_changes_nothing():
    reader, link = DocumentReader("source"), Link(0, "link", 2000, Meters())

    async def take(flags):
        link.dirty = set()
        link.replace(await gather(reader.read(json.dumps({"flags": flags}))))

    await take({"a": flag("on"), "b": flag("on")})
    link.appeared = frozenset()  # As after a restart.
    await take({"a": flag("on"), "b": flag("off", source="other")})
    assert link.dirty == {("", "b")}
    assert link.appeared == {source_hash("source"), source_hash("other")}

    before = dict(link.flags)
    with pytest.raises(BadDocument, match="limit of 2000 bytes"):
        await take({f"flag-{number}": flag() for number in range(100)})
    assert (link.flags, link.dirty) == (before, set())


async def test_a_snapshot_that_deletes_an_unknown_flag_still_drops_those_it_leaves_out():
    a, b = Flag.of("a", flag()), Flag.of("b", flag())
    link = Link(0, "link", 2000, Meters())
    link.replace({a.id: a, b.id: b})
    link.replace({a.id: a, ("", "never"): None})
    assert list(link.flags) == [a.id]
