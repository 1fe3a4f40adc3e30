"""/v1/fleet and `relay status`, on real trees."""

import json
import signal

import pytest
import trio
from trio_websocket import ConnectionClosed, ConnectionRejected, open_websocket_url

from tests.monitoring.support import client, edges, fleet, kill_switch, stand_in, until_conditions
from tests.support.nodes import eventually, flag, free_port, in_set, run_relay, write_flags

WELL = {"origin": [], "relay": [], "edge": []}
STALE = {name: ["stale"] for name in WELL}


async def chain(nodes, flag_file, **settings):
    origin = await nodes.start(flag_file, name="origin", **settings)
    relay = await nodes.start(origin, name="relay", **settings)
    edge = await nodes.start(relay, name="edge", **settings)
    await until_conditions(origin, WELL)
    return origin, relay, edge


def live(node, **options):
    return open_websocket_url(f"ws://127.0.0.1:{node.port}/v1/fleet/live", **options)


async def test_a_node_lists_all_below_it_through_a_loss_and_a_restart(nodes, flag_file):
    origin, relay, edge = await chain(nodes, flag_file)
    assert [
        (node["name"], node["depth"], node["role"], node["subscribers"], node["config_age_secs"])
        for node in (await fleet(origin))["nodes"]
    ] == [("origin", 0, "origin", 1, 0), ("relay", 1, "relay", 1, 0), ("edge", 2, "edge", 0, 0)]
    await until_conditions(relay, {"relay": [], "edge": []})

    await edge.stop()
    lost = (await until_conditions(origin, WELL | {"edge": ["lost"]}))["edge"]
    assert lost["last_contact_secs"] is not None and not lost["up_to_date"]

    await edge.start(sources=[{"uri": origin.uri}])
    assert (await until_conditions(origin, WELL))["edge"]["depth"] == 1


async def test_an_idle_child_stays_in_contact_and_does_not_report_its_growing_age(nodes, flag_file):
    origin, *_ = await chain(nodes, flag_file, heartbeat_secs=1)
    flag_file.write_text("{")
    await until_conditions(origin, STALE)
    [child] = origin.state.fleet.children

    await eventually(lambda: child.contact_at > child.reported_at + 4)
    entries = await until_conditions(origin, STALE)
    assert entries["edge"]["config_age_secs"] >= 4


async def test_nodes_below_a_lagging_one_lag_too(nodes, flag_file):
    origin = await nodes.start(flag_file, name="origin")
    async with stand_in(origin, "relay", children=edges(1, "edge")):
        await until_conditions(origin, WELL)
        write_flags(flag_file, {"checkout": flag("off")})
        lagging = WELL | {"relay": ["lagging"], "edge": ["lagging"]}
        assert (await until_conditions(origin, lagging))["edge"]["synced"]


async def test_a_node_that_shuts_down_is_stopped_and_holds_nothing_up(nodes, flag_file):
    origin = await nodes.start(flag_file, name="origin")
    edge = await nodes.spawn(origin, name="edge", drain_secs=4)
    await until_conditions(origin, {"origin": [], "edge": []})
    assert await edge.stop(signal.SIGTERM) == 0
    await until_conditions(origin, {"origin": [], "edge": ["stopped"]})
    assert (await run_relay("status", "--wait-synced", "--url", origin.url)).returncode == 0


async def test_an_unreadable_report_ends_only_that_stream(nodes, flag_file):
    origin, *_ = await chain(nodes, flag_file)
    async with stand_in(origin, "odd", children=[{}] * 20_000) as call:
        ended = await call.ended()
    assert ended.code == "INVALID_ARGUMENT" and "10400 nodes" in str(ended)
    await until_conditions(origin, WELL | {"odd": ["lost"]})


@pytest.fixture
async def teams(nodes, tmp_path):
    flags = {"pay": in_set("payments"), "find": in_set("search")}
    return await nodes.start(
        write_flags(tmp_path / "teams.json", flags),
        name="origin",
        teams={team: {"flag_sets": [team]} for team in ("payments", "search")},
        clients=[
            client("root", "operator"),
            client("shared", "edge"),
            client("payments-lead", "operator", "payments"),
            client("payments", "edge", "payments"),
            client("search", "edge", "search"),
        ],
    )


async def test_a_team_sees_only_its_own_nodes_flags_and_overrides(nodes, teams):
    def follow(parent, key):
        return nodes.start({"uri": parent.uri, "client_secret": key}, name=f"{key}-node")

    shared = await (await follow(teams, "shared")).until_ready()
    await follow(shared, "payments")
    await follow(shared, "search")
    await kill_switch(teams, "find", key="root", reason="secret of search")
    claim = edges(1, "impostor", teams=["payments"])
    async with stand_in(teams, "search-too", key="search", teams=["payments"], children=claim):
        overridden = {name: ["overridden"] for name in ("origin", "shared-node", "search-node")}
        rest = {"payments-node": [], "search-too": [], "impostor": []}
        await until_conditions(teams, overridden | rest, key="root")
        seen = await fleet(teams, key="payments-lead")

    assert [(n["name"], n["depth"]) for n in seen["nodes"]] == [("origin", 0), ("payments-node", 1)]
    flags = (await teams.get("/v1/fleet/flags", key="payments-lead")).json()
    assert (flags["total"], flags["flags"][0]["key"]) == (1, "pay")
    assert "find" not in json.dumps(seen) and "search" not in json.dumps(seen)
    assert (await fleet(teams, key="root"))["overrides"][0]["reason"] == "secret of search"


@pytest.mark.parametrize(("key", "status", "code"), [(None, 401, 4016), ("shared", 403, 4007)])
async def test_the_fleet_needs_an_operator(teams, key, status, code):
    for path in "/v1/fleet", "/v1/fleet/flags":
        assert (await teams.get(path, key=key)).status_code == status
    async with live(teams) as socket:
        await socket.send_message(json.dumps({"key": key}))
        with pytest.raises(ConnectionClosed) as closed:
            await socket.get_message()
    assert closed.value.reason.code == code


async def test_a_watcher_is_no_subscriber_and_is_cut_off_with_its_key(teams):
    async with live(teams) as socket:
        await socket.send_message('{"key": "root"}')
        assert json.loads(await socket.get_message())["nodes"][0]["subscribers"] == 0
        teams.reconfigure(clients=[client("other", "operator")])
        with pytest.raises(ConnectionClosed) as closed, trio.fail_after(30):
            while True:
                await socket.get_message()
    assert closed.value.reason.code == 4016


async def test_a_page_from_another_origin_may_not_watch(nodes, flag_file):
    origin = await nodes.start(flag_file)
    with pytest.raises(ConnectionRejected) as refusal:
        async with live(origin, extra_headers=[("Origin", "https://example.com")]):
            pass
    assert refusal.value.status_code == 403


async def test_reasons_are_kept_from_anonymous_callers_on_a_node_that_is_not_private(
    nodes, flag_file
):
    origin = await nodes.start(flag_file)
    edge = await nodes.start({"uri": origin.uri, "client_secret": "any"}, allow_anonymous=True)
    for node, reason in (origin, "why"), (await edge.until_ready(), None):
        await kill_switch(node, "checkout", reason="why")
        [override] = (await fleet(node))["overrides"]
        assert (override["values"], override["set_in"]) == ("false", "store")
        assert override["reason"] == reason


async def test_the_flag_list_is_searched_and_counts_evaluations_below(nodes, tmp_path):
    flags = {f"flag-{number:04}": flag() for number in range(2_500)}
    origin = await nodes.start(write_flags(tmp_path / "many.json", flags))
    edge = await (await nodes.start(origin, heartbeat_secs=1)).until_ready()
    for _ in range(3):
        await edge.request("POST", "/ofrep/v1/evaluate/flags/flag-2400", json={"context": {}})

    async def ask(**params):
        return (await origin.get("/v1/fleet/flags", params=params)).json()

    async def counted():
        first = (await ask(order="most_used"))["flags"][0]
        assert (first["key"], first["evaluations"], first["variants"]) == (
            "flag-2400",
            3,
            {"on": 3},
        )

    await eventually(counted)
    assert [each["key"] for each in (await ask())["flags"]] == list(flags)[:200]
    found = await ask(search="FLAG-240", order="least_used")
    assert (found["total"], found["matching"], found["flags"][-1]["key"]) == (2500, 10, "flag-2400")
    assert "most_used" in (await ask(order="random"))["error"]


async def test_status_waits_for_a_change_and_draws_the_tree(nodes, flag_file):
    origin, _, edge = await chain(nodes, flag_file)
    await nodes.start(origin, name="the [red]\x1b[2Jlast")
    write_flags(flag_file, {"checkout": flag("off")})
    result = await run_relay("status", "--wait-synced", "--url", origin.url)

    assert result.returncode == 0, result.stderr
    assert (await edge.document())["flags"]["checkout"]["defaultVariant"] == "off"
    _, *rows, _, total = result.stdout.splitlines()
    starts = ["origin ", "├─ relay ", "│  └─ edge ", "└─ the [red] [2Jlast "]
    assert [row[: len(start)] for row, start in zip(rows, starts, strict=True)] == starts
    assert total == "4 of 4 nodes are synced"


async def test_status_names_what_it_waited_for_in_vain(nodes, flag_file):
    origin, _, edge = await chain(nodes, flag_file)
    await edge.stop()
    flag_file.write_text("{")
    await until_conditions(origin, {"origin": ["stale"], "relay": ["stale"], "edge": ["lost"]})
    wait = "status", "--url", origin.url, "--wait-synced", "--timeout", 0

    result = await run_relay(*wait, "--json")
    assert result.returncode == 1
    assert "origin is stale, relay is stale, edge is lost" in result.stderr
    assert len(json.loads(result.stdout)["nodes"]) == 3
    lenient = await run_relay(*wait, "--ignore", "stale", "--ignore", "lost")
    assert lenient.returncode == 0 and "0 of 3 nodes are synced" in lenient.stdout


async def test_status_tells_a_refusal_from_no_answer(teams):
    for url, exit_code in (teams.url, 4), (f"127.0.0.1:{free_port()}", 3):
        result = await run_relay("status", "--url", url)
        assert (result.returncode, result.stderr.count("\n")) == (exit_code, 1)
