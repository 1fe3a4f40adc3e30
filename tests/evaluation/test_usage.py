"""Evaluation counts are added once however a link fails, and take bounded memory."""

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.flags.evaluation import Result
from relay.state import usage as usage_module
from relay.state.clients import Scope
from relay.state.usage import Together, Usage


def result(key, flag_set=""):
    return Result(flag_set, key, {}, "STATIC", "on", True)


def times(usage):
    return {entry.answer.key: entry.times for entry in usage.totals}


def flush(outbox, parent, scope=None):
    while batch := outbox.batch():
        outbox.confirm(parent.receive(batch, "child", scope or Scope()))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["a", "b", "send", "arrive", "answer", "lose", "lose receipt"])))
def test_each_evaluation_counts_once_whatever_is_lost_repeated_or_late(events):
    async def story():
        child, parent = Usage(), Usage()
        outbox = child.outbox()
        batches, receipts = [], []
        for event in events:
            match event:
                case "a" | "b":
                    child.count(result(event))
                case "send":
                    batches += filter(None, [outbox.batch()])
                case "arrive" if batches:  # The newest first, so old ones come late.
                    receipts.append(parent.receive(batches.pop(), "child", Scope()))
                case "answer" if receipts:
                    outbox.confirm(receipts.pop())
                case "lose":
                    del batches[-1:]
                case "lose receipt":
                    del receipts[-1:]
        flush(outbox, parent)
        for late in batches:
            parent.receive(late, "child", Scope())
        assert times(parent) == {key: events.count(key) for key in "ab" if key in events}

    trio.run(story)


async def test_the_time_last_seen_survives_a_wait_and_two_hops(autojump_clock):
    edge, relay, origin = Usage(), Usage(), Usage()
    from_edge, from_relay = edge.outbox(), relay.outbox()
    edge.count_all([Together([result("a"), result("b")])])
    await trio.sleep(5)
    edge.count(result("b"))
    from_edge.batch()  # Lost.
    await trio.sleep(3600)
    flush(from_edge, relay)
    await trio.sleep(30)
    flush(from_relay, origin)
    assert [(e.answer.key, e.times, round(e.age_secs)) for e in origin.totals] == [
        ("a", 1, 3635),
        ("b", 2, 3630),
    ]


async def test_a_full_queue_drops_the_oldest_and_says_how_many(monkeypatch):
    child, parent = Usage(), Usage()
    outbox = child.outbox()
    with monkeypatch.context() as patch:
        patch.setattr(usage_module, "MAX_TALLY_BYTES", 5000)
        for n in range(100):
            child.count_all([result(f"flag-{n}")] * 2)
        assert len(child.totals) == len(outbox.waiting) == 12
    flush(outbox, parent)
    assert times(parent) == {f"flag-{n}": 2 for n in range(88, 100)}
    assert parent.dropped == child.dropped == 176


async def test_a_backlog_goes_up_in_small_batches():
    child, parent = Usage(), Usage()
    outbox = child.outbox()
    child.count_all([result(f"flag-{n}") for n in range(6000)])
    first = outbox.batch()
    assert len(first) < 1 << 20
    assert outbox.confirm(parent.receive(first, "child", Scope())) is True
    flush(outbox, parent)
    assert len(parent.totals) == 6000


async def test_counts_stay_within_their_link_and_team():
    child, parent = Usage(), Usage()
    outbox = child.outbox(lambda flag_id: flag_id[1] != "from-a-file")
    child.count_all([result("ours", "web"), result("theirs", "pay"), result("from-a-file", "web")])
    flush(outbox, parent, Scope(frozenset(["web"])))
    assert times(parent) == {"ours": 1}


@pytest.mark.parametrize(
    "batch", [b"{", b'{"sender":"s","number":1,"entries":[[["","k","on","STATIC"],-5,0]]}']
)
async def test_an_unreadable_batch_counts_nothing(batch):
    parent = Usage()
    with pytest.raises(ValueError):
        parent.receive(batch, "child", Scope())
    assert times(parent) == {}
