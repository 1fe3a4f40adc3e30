"""What a parent holds of its children, in virtual time: ages, losses and bounds."""

import json
from contextlib import ExitStack

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from relay.config.load import load_settings
from relay.node import new_state
from relay.state import fleet, report_tree
from relay.state.clients import Grant, Scope
from relay.state.freshness import Freshness
from relay.state.report import own_report, report_for_parent, standing
from relay.state.report_tree import Report
from relay.state.roster import roster
from tests.monitoring.support import edges
from tests.support.nodes import ROOT


def node(name, sources=1, age=None):
    uris = [{"uri": f"grpc://127.0.0.1:{port + 1}"} for port in range(sources)]
    state = new_state(
        load_settings(command_line={"name": name, "sources": uris}), f"id of {name:.9}"
    )
    now = trio.current_time()
    for source in state.store.sources:
        source.freshness = Freshness.aged("local", age, now) if age else Freshness.current(now)
        state.store.commit(source, {})
    return state


def join(parent, name):
    return parent.fleet.joined(f"id of {name}", name, Grant(None, "edge", None, Scope()), bool)


def tell(child, **report):
    child.heard(1, json.dumps(report, separators=(",", ":")).encode())


def listed(state):
    return {entry.name: entry for entry in roster(own_report(state), None).nodes}


def size(report):
    return 1 + report.unlisted + sum(map(size, report.children))


def unwell(report):
    return report.unlisted_unwell + sum(child.unwell + unwell(child) for child in report.children)


async def test_ages_add_up_over_hops_and_are_no_news(autojump_clock):
    top, middle, edge = node("top"), node("middle", age=5), node("edge", age=100)
    with join(top, "middle") as upper, join(middle, "edge") as lower:
        lower.heard(1, report_for_parent(edge))
        before = standing(middle)
        await trio.sleep(20)
        assert standing(middle) == before
        upper.heard(1, report_for_parent(middle))
        await trio.sleep(30)
        ages = {name: entry.config_age_secs for name, entry in listed(top).items()}
    assert ages == {"top": 0, "middle": 55, "edge": 150}


async def test_a_silent_child_is_lost_with_all_below_it_until_it_speaks(autojump_clock):
    top = node("top")
    with join(top, "relay") as child:
        tell(child, children=edges(1))
        before = standing(top)
        await trio.sleep(69)
        assert listed(top)["relay"].conditions == []
        await trio.sleep(2)
        assert standing(top) != before
        for name in "relay", "edge-00000":
            entry = listed(top)[name]
            assert (entry.conditions, entry.up_to_date) == (["lost"], False)
            assert entry.last_contact_secs == entry.config_age_secs == 71
        child.spoke()
        assert listed(top)["edge-00000"].up_to_date


async def test_the_departed_are_forgotten_in_the_end(autojump_clock):
    top = node("top")
    with join(top, "edge") as child:
        tell(child)
    await trio.sleep(fleet.REMEMBER_SECS - 1)
    assert listed(top)["edge"].last_contact_secs == fleet.REMEMBER_SECS - 1
    await trio.sleep(2)
    assert list(listed(top)) == ["top"]


async def test_churn_is_bounded():
    top = node("top")
    for number in range(fleet.MAX_DEPARTED + 50):
        with join(top, f"pod-{number}"):
            pass
    assert len(list(top.fleet)) == fleet.MAX_DEPARTED


async def test_ten_thousand_ordinary_edges_fit_in_one_report():
    relay = node("relay")
    with ExitStack() as stack:
        for edge in edges(10_000):
            grant = Grant(None, "edge", None, Scope())
            tell(
                stack.enter_context(relay.fleet.joined(edge["id"], edge["name"], grant, bool)),
                **edge,
            )
        data = report_for_parent(relay)
    assert len(data) < 1 << 20
    assert len(report_tree.decode(data)[0].children) == 10_000


async def test_what_does_not_fit_is_counted_and_trouble_is_kept():
    relay, name = node("relay"), "é" * 30 + "{}"
    with join(relay, "a") as a, join(relay, "b") as b:
        tell(a, children=edges(4_000, name))
        tell(b, children=[*edges(4_000, name), {"name": "ill", "state": "local", "synced": True}])
        data = report_for_parent(relay)
    report = report_tree.decode(data)[0]
    shown = roster(report, None)
    assert len(data) <= report_tree.MAX_REPORT_BYTES
    assert size(report) == len(shown.nodes) + shown.unlisted == 8_004
    assert shown.unlisted and not shown.unlisted_unwell
    assert "ill" in [entry.name for entry in shown.nodes]


async def test_large_reports_make_room_for_small_ones():
    top = node("top")
    with ExitStack() as stack:
        small = stack.enter_context(join(top, "small"))
        tell(small, children=edges(50))
        for number in range(5):
            tell(stack.enter_context(join(top, f"large-{number}")), children=edges(9_000))
        assert len(small.report.children) == 50
        held = sum(len(child.report.children) for child in top.fleet)
        assert held <= fleet.MAX_WEIGHT // report_tree.NODE_BYTES
        assert size(own_report(top)) == 1 + 6 + 50 + 5 * 9_000


async def test_no_report_that_we_accept_makes_our_own_unacceptable(autojump_clock):
    most = report_tree.MAX_NUMBER
    deepest = {"age_secs": most, "silent_secs": most, "unlisted": most, "unlisted_unwell": most}
    for _ in range(report_tree.MAX_DEPTH):
        deepest = {"age_secs": most, "unlisted": most, "children": [deepest]}
    relay = node("r" * 200)
    with join(relay, "\0" * 5_000) as child:
        tell(child, **deepest)
        await trio.sleep(10)
        assert report_tree.decode(report_for_parent(relay))[0].name == "r" * report_tree.MAX_NAME


async def test_one_upstream_is_not_told_the_keys_of_anothers_flags():
    for sources, told in (1, True), (2, False):
        relay = node("relay", sources)
        with join(relay, "edge") as child:
            tell(child, overridden_here=["merger"], children=edges(1, overridden_here=["merger"]))
            assert (b"merger" in report_for_parent(relay)) is told


@pytest.mark.parametrize(
    "report",
    [
        {"children": [{}] * 20_000},
        {"name": "n" * 101},
        {"age_secs": -1},
        {"subscribers": "many"},
        json.loads('{"children":[' * 40 + "]}" * 40),
        [],
    ],
)
def test_a_report_past_the_limits_is_refused(report):
    with pytest.raises(ValueError):
        report_tree.decode(json.dumps(report).encode())


def test_a_stored_report_is_still_read_and_unknown_members_are_ignored():
    report, _ = report_tree.decode((ROOT / "tests/monitoring/samples/report-1.json").read_bytes())
    assert [(e.name, e.config_age_secs, e.conditions) for e in roster(report, None).nodes] == [
        ("relay", 0, ["overridden"]),
        ("behind", 13, ["stale", "lagging"]),
        ("gone", 40, ["lost"]),
        ("well", 0, []),
    ]


def reports(children):
    return st.builds(Report, name=st.text(max_size=100), synced=st.booleans(), children=children)


@given(
    st.recursive(
        reports(st.just(())), lambda below: reports(st.lists(below).map(tuple)), max_leaves=30
    ),
    st.integers(0, 3_000),
)
def test_fitting_loses_count_of_no_node_and_of_no_trouble(report, room):
    fitted, weight = report_tree.decode(report_tree.fitted(report, room))
    assert weight <= room or not fitted.children
    assert (size(fitted), unwell(fitted)) == (size(report), unwell(report))


@pytest.mark.parametrize("synced", [(False, True), (True, False), (True, True), (False, False)])
@pytest.mark.parametrize("several_upstreams", [False, True])
def test_a_node_with_its_link_and_a_fallback_open_is_listed_once(synced, several_upstreams):
    below = (Report("e", "edge", synced=True),)
    streams = [
        Report("r", "relay", synced=each, children=below, several_upstreams=several_upstreams)
        for each in synced
    ]
    _, *nodes = roster(Report("o", "origin", synced=True, children=tuple(streams)), None).nodes
    relays = [node.up_to_date for node in nodes if node.name == "relay"]
    assert relays == (list(synced) if several_upstreams else [any(synced)])
    assert [node.up_to_date for node in nodes if node.name == "edge"] == [any(synced)]
