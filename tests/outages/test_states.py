"""The six states and the guards, on the mock clock, with links that the tests move by hand."""

import time
from contextlib import contextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from relay.config.load import load_settings
from relay.flags.errors import BadDocument, BadFlag
from relay.flags.flag import Flag
from relay.flags.names import source_hash
from relay.node import new_state
from relay.state.clients import Client
from relay.state.freshness import Freshness, oldest
from relay.state.source import Lineage
from relay.storage.fgs import Contents, Header
from relay.storage.moment import Moment
from relay.upstream.intake import Intake
from tests.support.nodes import flag

MAX_AGE, GRACE, HEARTBEAT = 1000, 300, 10_000


def flags(source="a", **defaults):
    made = (Flag.of(key, flag(default, source=source)) for key, default in defaults.items())
    return {each.id: each for each in made}


class Edge:
    def __init__(self, **more):
        table = {"sources": [{"uri": "grpc://up"}], "heartbeat_secs": HEARTBEAT, **more}
        settings = load_settings(command_line=table)
        self.state = new_state(settings, "edge")
        self.source = self.state.store.sources[0]
        self.intake = Intake(self.state, self.source, settings, GRACE)

    @property
    def says(self):
        """(state, ready, source, age)"""
        freshness = self.state.store.freshness
        age = freshness and freshness.whole_age(trio.current_time())
        return self.state.phase, self.state.ready, freshness and freshness.origin, age

    @property
    def serves(self):
        return {each.key: each.definition()["defaultVariant"] for each in self.source.flags.flags()}

    def load(self, origin, age, found):
        freshness = Freshness.aged(origin, age, trio.current_time())
        Contents(Header.of(self.source), found, ()).fill(self.state.store, self.source, freshness)

    @contextmanager
    def linked(self, found, **more):
        with self.intake.open_link(0, "up") as link:
            self.hear(link, found, **more)
            yield link

    def hear(self, link, found, *, origin="stream", age=None, **more):
        now = link.heard_at = trio.current_time()
        link.freshness = Freshness.current(now) if age is None else Freshness.aged(origin, age, now)
        for name, value in more.items():
            setattr(link, name, value)
        link.replace(found)
        self.intake.review()


@pytest.fixture
async def edge(nursery):
    edge = Edge(ready_max_age_secs=MAX_AGE)
    nursery.start_soon(edge.intake.review_on_time)
    return edge


async def pass_time(secs):
    await wait_all_tasks_blocked()
    trio.lowlevel.current_clock().jump(secs)
    await wait_all_tasks_blocked()


async def reach(edge, state):
    if state in ("local", "bootstrap"):
        edge.load(state, 50, flags(old="on"))
    elif state != "starting":
        with edge.linked(flags(old="on")):
            pass
        await pass_time(50 if state == "stream_lost" else MAX_AGE + 1)
    assert edge.says[0] == state


@pytest.mark.parametrize("state", ["starting", "local", "bootstrap", "stream_lost", "too_old"])
async def test_the_stream_wins_from_every_state_and_then_is_lost(edge, mock_clock, state):
    await reach(edge, state)
    with edge.linked(flags(new="on")):
        await pass_time(2 * MAX_AGE)
        assert edge.says == ("live", True, "stream", 0)
        assert edge.serves == {"new": "on"}
    await pass_time(7)
    assert edge.says == ("stream_lost", True, "stream", 7)


@pytest.mark.parametrize(
    ("state", "origin"), [("local", "local"), ("bootstrap", "bootstrap"), ("stream_lost", "stream")]
)
async def test_each_state_without_a_stream_grows_too_old(edge, mock_clock, state, origin):
    await reach(edge, state)
    await pass_time(MAX_AGE - 50)
    assert edge.says == (state, True, origin, MAX_AGE)
    await pass_time(1)
    assert edge.says == ("too_old", False, origin, MAX_AGE + 1)


@pytest.mark.parametrize("state", ["starting", "local", "too_old"])
async def test_a_bootstrap_file_moves_a_node_on(edge, mock_clock, state):
    await reach(edge, state)
    edge.load("bootstrap", 20, flags(new="on"))
    assert (edge.says, edge.serves) == (("bootstrap", True, "bootstrap", 20), {"new": "on"})


async def test_time_alone_never_starts_a_node_and_an_old_file_starts_it_too_old(edge, mock_clock):
    await pass_time(10 * MAX_AGE)
    assert edge.says == ("starting", False, None, None)
    edge.load("local", 2 * MAX_AGE, flags(old="on"))
    assert edge.says == ("too_old", False, "local", 2 * MAX_AGE)


async def test_by_default_no_age_makes_a_node_unready(mock_clock):
    edge = Edge()
    edge.load("local", 10**8, flags(old="on"))
    assert edge.says == ("local", True, "local", 10**8)


@pytest.mark.parametrize("origin", ["local", "bootstrap"])
async def test_a_child_is_in_its_parents_state(edge, mock_clock, origin):
    with edge.linked(flags(a="on"), origin=origin, age=600) as link:
        await pass_time(10)
        assert edge.says == (origin, True, origin, 610)
        edge.hear(link, flags(a="on"))
        assert edge.says == ("live", True, "stream", 0)


async def test_the_blind_spot_ends_even_while_the_link_is_kept(edge, mock_clock):
    with edge.linked(flags(a="on")) as link:
        await pass_time(HEARTBEAT + 9)
        assert edge.says[3] == 0
        await pass_time(1)
        assert edge.says[3] == HEARTBEAT + 10
        edge.hear(link, flags(a="on"))
        edge.intake.confirm(link, trio.current_time())
        assert edge.says == ("live", True, "stream", 0)


async def test_a_backlog_read_after_a_freeze_is_not_taken_as_current(edge, mock_clock):
    with edge.linked(flags(a="on")) as link:
        mock_clock.jump(3 * HEARTBEAT)
        edge.hear(link, flags(a="off"))  # Sent long ago, by a parent that has since gone.
    assert (edge.says[3], edge.serves) == (2 * HEARTBEAT, {"a": "off"})


@pytest.mark.parametrize("age", [None, 100])
async def test_steady_messages_with_no_answer_among_them_are_a_backlog(edge, mock_clock, age):
    with edge.linked(flags(a="on")) as link:
        for _ in range(8):
            await pass_time(HEARTBEAT / 4)
            edge.hear(link, flags(a="on"), age=age)
        assert edge.says[3] == HEARTBEAT + (age or 0)


async def test_a_first_snapshot_that_trickles_in_is_not_current(edge, mock_clock):
    with edge.intake.open_link(0, "up") as link:
        await pass_time(1.05 * HEARTBEAT)
        edge.hear(link, flags(a="on"))
        assert edge.says == ("stream_lost", True, "stream", 0.05 * HEARTBEAT)


@pytest.mark.parametrize("fault", ["document", "flag"])
async def test_a_refusal_ages_the_flags_from_the_first_fault(edge, mock_clock, fault):
    with edge.linked(flags(a="on")) as link:
        for _ in range(2):
            if fault == "flag":
                edge.hear(link, {("", "a"): BadFlag("", "a", "no variants")})
            else:
                link.refuse(BadDocument("cut short"))
                edge.intake.review()
            await pass_time(5)
        assert (edge.says, edge.serves) == (("stream_lost", True, "stream", 10), {"a": "on"})
        edge.hear(link, flags(a="off"))
        assert edge.says[3] == 0


async def test_a_partial_set_keeps_the_missing_source_for_the_grace(edge, mock_clock):
    edge.load("local", 5, flags("a", one="on", gone="on") | flags("b", two="on"))
    with edge.linked(flags("a", one="off")):
        await pass_time(GRACE - 1)
        assert edge.serves == {"one": "off", "two": "on"}
        assert edge.says[3] == GRACE + 4
        await pass_time(1)
        assert (edge.says, edge.serves) == (("live", True, "stream", 0), {"one": "off"})


async def test_an_empty_set_wipes_nothing_until_the_source_appears(edge, mock_clock):
    edge.load("local", 5, flags(one="on", two="on"))
    with edge.linked({}) as link:
        assert edge.serves == {"one": "on", "two": "on"}
        edge.hear(link, flags(one="on"))
        assert (edge.says[0], edge.serves) == ("live", {"one": "on"})
        edge.hear(link, {})
        assert edge.serves == {}


async def test_a_parent_that_names_the_source_is_believed(edge, mock_clock):
    edge.load("local", 5, flags("a", one="on"))
    with edge.linked({}, lineage=Lineage(sources=frozenset([source_hash("a")]))):
        assert (edge.says[0], edge.serves) == ("live", {})


async def test_an_empty_first_message_waits_for_start_up_to_settle(edge, mock_clock):
    with edge.linked({}):
        assert edge.says[0] == "starting" and not edge.source.connected_to
        edge.state.settle()
        assert edge.says[0] == "live"


async def test_a_poll_that_turns_old_during_the_grace_deletes_nothing(edge, mock_clock):
    edge.load("local", 0, flags("a", x="on") | flags("b", y="on"))
    partial = flags("a", x="on")
    with edge.linked(partial, polled=True) as link:
        edge.hear(link, partial, origin="local", age=500)
        await pass_time(GRACE + 1)
        assert edge.serves == {"x": "on", "y": "on"}


async def test_an_older_parent_rolls_nothing_back_but_its_own_clients_count(edge, mock_clock):
    top, old, new = (
        Client(name, "sdk", defined_by=by)
        for name, by in [("top", "origin"), ("old", "parent"), ("new", "parent")]
    )
    revoked = Client("revoked", "sdk", defined_by="origin")
    with edge.linked(flags(a="off"), parent="parent", clients=(top, old)):
        pass
    await pass_time(10)

    with edge.linked(
        flags(a="on"), origin="local", age=13, parent="parent", clients=(revoked, new)
    ) as link:
        assert (edge.says, edge.serves) == (("stream_lost", True, "stream", 10), {"a": "off"})
        assert [client.id for client in edge.source.clients] == ["top", "new"]
        assert not edge.source.connected_to
        edge.hear(link, flags(b="on"))
        assert (edge.says[0], edge.serves) == ("live", {"b": "on"})


@pytest.mark.parametrize(("age", "default"), [(12, "on"), (500, "off")])
async def test_a_parent_is_taken_within_two_seconds_or_with_the_same_flags(
    edge, mock_clock, age, default
):
    edge.load("local", 10, flags(a="off"))
    with edge.linked(flags(a=default), origin="bootstrap", age=age):
        assert (edge.says[2:], edge.serves) == (("bootstrap", age), {"a": default})


def test_several_sources_report_the_oldest():
    both = oldest([Freshness.current(100), Freshness.aged("local", 30, 100)])
    assert (both.origin, both.age(100), both.live) == ("local", 30, False)


@pytest.mark.parametrize(
    ("now", "secs"),
    [
        (Moment(5060, "boot", 160), 60),
        (Moment(4000, "boot", 160), 60),  # The clock was set back.
        (Moment(5010, "boot", 160), 60),  # By less than the time that has passed.
        (Moment(5060, "next", 20), 60),
        (Moment(4990, "next", 20), 20),
        (Moment(0, "next", 20), 5000),  # A board with no battery.
        (Moment(5060, None, 9000), 60),
    ],
)
def test_no_clock_makes_a_stored_moment_look_recent(now, secs):
    assert now.since(Moment(5000, "boot", 100)) == secs


def test_a_moment_is_on_the_wall_clock():
    assert time.time() <= Moment.now().unix <= time.time()
