"""Evaluation counts are added once however a link fails, and take bounded memory."""

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from relay.flags.evaluation import Result
from relay.state import usage as usage_module
from relay.state.clients import Scope
from relay.state.usage import Together, Usage
from tests.evaluation.support import ANN, STAFF, client, evaluate
from tests.support.forwarder import Forwarder
from tests.support.nodes import eventually, flag, run_relay, write_flags


def result(key, flag_set=""):
    return Result(flag_set, key, {}, "STATIC", "on", True)


def times(usage):
    return {entry.answer.key: entry.times for entry in usage.totals}


def flush(outbox, parent, scope=None):
    while batch := outbox.batch():
        outbox.confirm(parent.receive(batch, "child", scope or Scope()))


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
        assert len(child.totals) == len(outbox.waiting) == 11
    flush(outbox, parent)
    assert times(parent) == {f"flag-{n}": 2 for n in range(89, 100)}
    assert parent.dropped == child.dropped == 178


@pytest.mark.parametrize("key", ["flag", "\x01☃" * 300], ids=["short", "long when encoded"])
async def test_a_backlog_goes_up_in_small_batches_and_steady_load_does_not_prolong_it(key):
    child, parent = Usage(), Usage()
    outbox = child.outbox()
    every = [Together([result(f"{key}-{n}") for n in range(3000)])]
    child.count_all(every)
    for _ in range(100):
        batch = outbox.batch()
        assert len(batch) < 1 << 20
        child.count_all(every)
        if not outbox.confirm(parent.receive(batch, "child", Scope())):
            break
    assert list(times(parent).values()) == [1] * 3000


async def test_what_gathered_behind_a_lost_batch_follows_it_at_once():
    child, parent = Usage(), Usage()
    outbox = child.outbox()
    child.count(result("before"))
    outbox.batch()
    child.count(result("during"))
    assert outbox.confirm(parent.receive(outbox.batch(), "child", Scope())) is True
    assert outbox.confirm(parent.receive(outbox.batch(), "child", Scope())) is False
    assert times(parent) == {"before": 1, "during": 1}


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


async def counts(node, **options):
    flags = (await node.get("/v1/usage", **options)).json()["flags"]
    return {
        (flag["key"], answer["variant"], answer["reason"]): answer["count"]
        for flag in flags
        for answer in flag["answers"]
    }


async def until_counted(node, expected):
    async def counted():
        assert await counts(node) == expected

    await eventually(counted)


async def test_counts_wait_out_an_outage_and_reach_the_top(nodes, nursery, flag_file):
    write_flags(flag_file, {"staff": flag("off", targeting=STAFF), "checkout": flag()})
    origin = await nodes.start(flag_file)
    relay = await nodes.start(origin, heartbeat_secs=0.5)
    link = await Forwarder(relay.port).start(nursery)
    edge = await (await nodes.start(link)).until_ready()  # Its first heartbeat is 30 s away.

    link.cut()
    await edge.until_health(state="stream_lost")
    for context in ANN, ANN, {}:
        await evaluate(edge, "staff", context)
    await evaluate(edge, "absent")
    await evaluate(relay, "", ANN)
    match, static = ("staff", "on", "TARGETING_MATCH"), ("checkout", "on", "STATIC")
    await until_counted(origin, {match: 1, static: 1})

    link.heal()
    everything = {match: 3, ("staff", "off", "DEFAULT"): 1, static: 1}
    await until_counted(origin, everything)
    link.cut()
    await edge.until_health(state="stream_lost")
    await evaluate(edge, "checkout")
    link.heal()
    await until_counted(origin, everything | {static: 2})
    assert await counts(relay) == await counts(origin)


async def test_a_teams_operator_sees_only_its_flags(nodes, write_sets):
    clients = [client("app"), client("ops", "operator", team="web")]
    node = await nodes.start(write_sets(), teams={"web": {"flag_sets": ["web"]}}, clients=clients)
    await evaluate(node, key="app-key")
    assert await counts(node, key="ops-key") == {("banner", "on", "STATIC"): 1}
    assert (await node.get("/v1/usage", key="app-key")).status_code == 403


async def test_the_command_shows_used_unused_and_deleted_flags(nodes, flag_file):
    node = await nodes.start(write_flags(flag_file, dict.fromkeys(["gone", "used"], flag())))
    await evaluate(node)
    write_flags(flag_file, dict.fromkeys(["idle", "used"], flag()))
    await node.until_serving({"idle": "on", "used": "on"})
    result = await run_relay("usage", "--url", node.url, "--state-dir", node.state_dir)
    assert [line.split()[:5] for line in result.stdout.splitlines()[-3:]] == [
        ["gone", "(deleted)", "-", "on", "STATIC"],
        ["idle", "-", "-", "-", "0"],
        ["used", "-", "on", "STATIC", "1"],
    ]
