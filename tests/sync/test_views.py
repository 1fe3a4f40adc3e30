"""The store and its views, with no network."""

import json
import random
import sys

import msgspec
import pytest

from relay.flags.flag import Flag
from relay.flags.records import Record
from relay.flags.selector import Selector
from relay.flags.vespa import FlagData
from relay.state import store as store_module
from relay.state.clients import Scope
from relay.state.freshness import Freshness
from relay.state.source import Source
from relay.state.store import Store
from relay.state.view import MIN_LOG, Lens
from tests.support.nodes import in_set


def new_store(*names):
    sources = [Source(name, [name], is_file=True) for name in names or ["only"]]
    return Store("node", sources, context={}, fractional=None)


def made(key, flag_set="", source="only", **more):
    return Flag.of(key, in_set(flag_set, source=source, **more))


def put(store, *flags, source=0):
    store.commit(store.sources[source], {each.id: each for each in flags})


def lens(selector="", sets=None, for_nodes=False):
    return Lens(Scope(sets and frozenset(sets)), Selector.parse(selector), for_nodes)


def held(view):
    return {each.id: each for each in view}


def test_the_later_source_wins_and_a_shadowed_flag_returns():
    store, early, late = (
        new_store("early", "late"),
        made("k", source="early"),
        made("k", source="late"),
    )
    everything, of_early = store.view(lens()), store.view(lens("source=early"))
    put(store, late, source=1)
    put(store, early)
    assert (list(everything), list(of_early)) == ([late], [])
    store.commit(store.sources[1], {late.id: None})
    assert list(everything) == list(of_early) == [early]


def test_the_greatest_set_that_a_team_sees_wins_a_key_and_nodes_get_them_all():
    store = new_store()
    put(store, *(made("k", name) for name in ["a", "", "b", "Z"]))

    def sets(*arguments, **options):
        return [each.flag_set for each in store.view(lens(*arguments, **options))]

    assert sets() == sets("source=only") == ["b"]
    assert sets(sets=["", "Z"]) == ["Z"]
    assert sets("flagSetId=") == [""]
    assert sets("flagSetId=b", sets=["a"]) == sets("source=") == []
    assert sets(for_nodes=True) == ["b", "a", "Z", ""]


@pytest.mark.parametrize("seed", range(10))
def test_a_view_that_follows_equals_a_fresh_one_and_so_does_any_cursor(seed):
    rng, store = random.Random(seed), new_store("x", "y")
    selectors = ["", "flagSetId=a", "flagSetId=", "source=x", "source=y"]
    lenses = [lens(s, t, n) for s in selectors for t in (None, ["a", "b"]) for n in (False, True)]
    views, history = [store.view(each) for each in lenses], []
    for _ in range(30):
        history.append((store.version, [held(view) for view in views]))
        place = rng.randrange(2)
        flags = [
            made(rng.choice("klm"), rng.choice(["", "a", "b", "c"]), "xy"[place], targeting=n)
            for n in rng.choices(range(2), k=3)
        ]
        store.commit(store.sources[place], {f.id: rng.choice([f, f, None]) for f in flags})

    fresh = new_store("x", "y")
    for place, source in enumerate(store.sources):
        put(fresh, *source.flags.flags(), source=place)
    for place, view in enumerate(views):
        expected = fresh.view(view.lens)
        assert (held(view), view.digest, view.size) == (
            held(expected),
            expected.digest,
            expected.size,
        )
        for version, copies in history:
            applied = copies[place] | view.changes_since(version)
            assert {flag_id: each for flag_id, each in applied.items() if each} == held(view)


def test_what_is_derived_is_made_once_for_each_version_of_the_view():
    store, calls = new_store(), []
    view = store.view(lens("flagSetId=a"))
    for each in [made("k", "a"), made("k", "a"), made("k", "b"), made("j", "a")]:
        put(store, each)
        view.derive(calls.append)
    assert len(calls) == 2


@pytest.mark.parametrize(("padding", "changes"), [(0, MIN_LOG + 2), (300_000, 6)])
def test_the_log_is_bounded_in_entries_and_in_bytes(padding, changes):
    store = new_store()
    view = store.view(lens())
    for number in range(changes):
        put(store, made("k", targeting=[number, "x" * padding]))
    assert view.changes_since(0) is None
    assert list(view.changes_since(store.version - 2)) == [("", "k")]


def test_idle_views_are_bounded_in_number_and_bytes_and_held_ones_stay(monkeypatch):
    monkeypatch.setattr(store_module, "IDLE_VIEW_BYTES", 10_000)
    store = new_store()
    put(store, *(made("k", str(n), targeting="x" * 3000) for n in range(10)))
    with store.holding(lens()) as kept:
        for selectors in (map("flagSetId={}".format, range(10)), map(str, range(1024))):
            idle = store.view(lens("idle"))
            for selector in selectors:
                store.view(lens(selector))
            assert store.view(lens("idle")) is not idle
        assert store.view(lens()) is kept


def test_a_team_hears_of_no_override_that_may_turn_out_to_be_anothers():
    store = new_store("early", "late")
    for key in ("ours", "theirs", "forced"):
        data = msgspec.convert({"id": key, "rules": [{"value": False}]}, FlagData)
        store.overrides.emergency.merge([Record(key, None, 1, data)])
    child, provider = (store.view(lens(sets=["a"], for_nodes=each)) for each in (True, False))

    def deliver(place, *flags):
        store.sources[place].freshness = Freshness.current(0)
        put(store, *flags, source=place)

    def told():
        return {record.key for record in child.overrides_since(-1)}

    assert told() == set()
    deliver(0, made("ours", "a"))
    assert told() == {"ours"}
    deliver(1, made("theirs", "b"))
    assert told() == {each.key for each in provider} == {"ours", "forced"}


def lines_run(action):
    """A measure of work that no load on the machine can change."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def test_a_change_or_an_invented_selector_costs_the_same_among_many_flags_as_among_few():
    def work(flags):
        store = new_store()
        put(store, *(made(f"k{n}", "ab"[n % 2]) for n in range(flags)))
        views = [store.view(lens(each)) for each in ("", "flagSetId=a", "source=only")]
        version = store.version

        def act():
            put(store, made("k0", "a", default="off"))
            for view in views:
                [changed] = view.changes_since(version).values()
                assert json.loads(changed.json)["defaultVariant"] == "off" and view.digest
            assert not store.view(lens("source=new")) and not store.view(lens("flagSetId=new"))

        return lines_run(act)

    work(2)  # Fills the interpreter's own caches.
    assert work(10_000) == work(10)
