"""Layers, expiry, and what a child makes of what its parents send."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.flags.records import Record
from relay.state.overrides import Overrides
from relay.wire.overrides import decode_overrides, encode_overrides
from tests.support.overrides import data, flag, front_value

SAMPLES = Path(__file__).parent / "samples"


def node(clock=time.time):
    return Overrides(lambda keys: None, clock)


def write(overrides, value, flag_set=None, *, layer="stored", **members):
    new = None if value is None else data(value=value, flagSetId=flag_set, **members)
    table = getattr(overrides, layer)
    held = table.get((flag_set, "checkout")) or Record("checkout", flag_set)
    table.merge([record := held.followed_by(overrides.next_stamp("checkout"), new, "ana")])
    return record


def connect(parent, child):
    child.inherit("parent", decode_overrides(encode_overrides(parent.published("checkout"))))


def served(overrides, *flags, known=True):
    applied = overrides.apply("checkout", flags, known=known)
    return {f.flag_set: (d := f.definition())["variants"][d["defaultVariant"]] for f in applied}


def at(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


def test_the_file_beats_the_store_which_beats_the_parent_whatever_their_age():
    parent, child = node(), node()
    write(child, "file", layer="emergency")
    write(child, "store", "shop")
    write(parent, "parent's file", layer="emergency")
    write(parent, "parent's store", "shop")
    connect(parent, child)
    stack = [layer.data.rules[0].value for layer in child.layers("shop", "checkout")]
    assert stack == ["file", "store", "parent's file", "parent's store"]
    assert child.in_force == 2


def test_an_override_of_one_set_leaves_the_others_alone():
    relay, shop, ads = node(), flag(flag_set="shop"), flag(flag_set="ads")
    write(relay, False, "shop")
    assert served(relay, shop, ads) == {"shop": False, "ads": True}
    assert relay.apply("checkout", (shop, ads), known=True)[1] is ads
    write(relay, None, "shop")
    assert relay.apply("checkout", (shop, ads), known=True) == (shop, ads)
    assert relay.in_force == 0


def test_flags_are_made_up_for_sets_that_lack_the_key():
    relay = node()
    write(relay, False)
    assert served(relay, known=False) == {"": False}
    assert served(relay, flag(flag_set="ads")) == {"ads": False}
    write(relay, True, "shop")
    assert served(relay, flag(flag_set="ads")) == {"ads": False, "shop": True}


def test_neither_failover_nor_a_lost_disk_undoes_a_kill_but_a_clear_does():
    first, second, child = node(), node(), node()
    write(second, None)
    write(first, False)
    for parent in first, second, node():
        connect(parent, child)
        assert front_value(child) is False
    write(empty := node(), None)
    connect(empty, child)
    connect(first, child)
    assert front_value(child) is None


@pytest.mark.parametrize("layer", ["stored", "emergency"])
def test_replicas_that_fell_back_on_each_other_can_still_clear_their_own_kill(layer):
    one, other = node(), node()
    for _ in range(3):
        write(one, False, layer=layer)
        connect(one, other)
        connect(other, one)
        write(one, None, layer=layer)
        other.stored.merge(one.stored)
        assert front_value(one) is None
        assert len(one.published("checkout")[0].stamps) == 1
        assert front_value(other) is (None if layer == "stored" else False)


def test_a_replicas_echo_of_a_newer_clear_does_not_hide_the_origins_kill():
    origin, one, other = node(), node(), node()
    write(origin, False)
    write(one, None)
    connect(one, other)
    other.stored.merge(one.stored)
    connect(origin, other)
    assert front_value(other) is False


def test_an_echo_that_came_before_its_write_does_not_return_after_many_more():
    one, other = node(), node()
    write(one, False)
    connect(one, other)
    for value in [False, None] * 20:
        write(one, value)
        other.stored.merge(one.stored)
        assert front_value(other) is value


def test_a_reason_does_not_travel():
    write(relay := node(), False, reason="breach")
    assert b"breach" not in encode_overrides(relay.published("checkout"))


steps = st.tuples(
    st.integers(0, 2),
    st.sampled_from(["stored", "emergency"]),
    st.sampled_from([None, "shop"]),
    st.sampled_from([None, 1, 2]),
    st.booleans(),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(steps, max_size=12), st.permutations([1000, 2000, 3000]))
def test_every_write_reaches_the_end_of_a_chain_whatever_the_clocks_say(script, clocks):
    chain = [node(lambda now=now: now) for now in clocks] + [node()]
    for depth, layer, flag_set, value, link_is_up in script:
        write(chain[depth], value, flag_set, layer=layer)
        if link_is_up:
            connect(chain[depth], chain[depth + 1])
    for depth in range(3):
        connect(chain[depth], chain[depth + 1])
    due = [
        record.data
        for above in reversed(chain)
        for table in (above.emergency, above.stored)
        for record in sorted(table, key=lambda record: -record.stamp)
        if record.data
    ]
    assert [layer.data for layer in chain[-1].layers("shop", "checkout")] == due


def test_replicas_agree_on_two_writes_of_the_same_microsecond():
    one, other = node(lambda: 5), node(lambda: 5)
    records = [write(one, 1), write(other, 2)]
    one.stored.merge(records)
    other.stored.merge(records)
    assert front_value(one) == front_value(other)


async def test_an_expiry_fires_on_time_and_uncovers_the_layer_below(autojump_clock, nursery):
    start, changes = trio.current_time(), []

    def clock():
        return 1000 + trio.current_time() - start

    parent, child = node(clock), Overrides(lambda keys: changes.append(clock()), clock)
    nursery.start_soon(child.expire_on_time)
    await trio.sleep(0.25)
    write(parent, "long", expiresAt=at(1060))
    write(parent, "short", layer="emergency", expiresAt=at(1030.5))
    connect(parent, child)
    await trio.sleep(45)
    assert front_value(child) == "long"
    await trio.sleep(45)
    assert (child.in_force, changes) == (0, [1000.25, 1030.5, 1060])


def test_a_deadline_is_moved_to_the_receivers_clock():
    sample = (SAMPLES / "wire-1.json").read_bytes()
    [published] = decode_overrides(sample)
    assert published.layers[0].deadline == pytest.approx(time.time() + 7200, abs=60)
    assert published.layers[0].data == data(flagSetId="shop", expiresAt="2026-01-01T02:00:00Z")


def test_members_from_a_later_release_are_ignored_and_nonsense_is_not():
    message = json.loads((SAMPLES / "wire-1.json").read_bytes())
    message["new"] = message["overrides"][0]["new"] = message["overrides"][0]["layers"][0][
        "new"
    ] = 1
    assert decode_overrides(json.dumps(message).encode())[0].id == ("shop", "checkout")
    for nonsense in b"", b"{}", b"\xff", b"[" * 99_999:
        with pytest.raises(ValueError, match="unreadable overrides"):
            decode_overrides(nonsense)
