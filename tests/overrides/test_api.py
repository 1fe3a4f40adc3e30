"""/flags/v1 through a real port: Vespa's routes, and the walls between teams."""

import json
import shutil
import stat

import pytest

from relay.config.errors import BadSetting
from relay.state.clients import hash_key
from tests.support.nodes import eventually, flag, free_port, in_set, write_flags
from tests.support.overrides import Operator, in_secs, until_value, value_at

KILL = {"id": "checkout", "rules": [{"value": False}]}


@pytest.fixture
async def relay(nodes, flag_file):
    return await nodes.start(flag_file)


@pytest.fixture
async def teams(nodes, tmp_path):
    """A node where teams a and b each have `checkout`. A client's key is its id."""
    flags = [in_set("a", key="checkout"), in_set("b", key="checkout"), in_set("b", key="secret")]
    clients = [
        {"id": f"{role}-{team}", "role": role, "team": team}
        for team in "ab"
        for role in ("operator", "edge")
    ] + [{"id": "operator-all", "role": "operator"}]
    return await nodes.start(
        write_flags(tmp_path / "flags.json", flags),
        teams={team: {"flag_sets": [team]} for team in "ab"},
        clients=[client | {"key_sha256": hash_key(client["id"])} for client in clients],
    )


async def test_vespas_routes_give_vespas_bodies(relay):
    api, root = Operator(relay), f"{relay.url}/flags/v1"
    assert (await api.get("")).json() == {
        "data": {"url": f"{root}/data"},
        "defined": {"url": f"{root}/defined"},
    }
    assert (await api.get("data/")).text == '{"flags":[]}'
    assert (await api.get("data/checkout")).status_code == 404

    put = await api.request("PUT", "data/checkout", json=KILL)
    assert (put.status_code, put.text, put.headers["content-type"]) == (200, "", "application/json")
    assert await value_at(relay) is False
    assert (await api.get("data/checkout/")).text == '{"id":"checkout","rules":[{"value":false}]}'
    assert (await api.get("data?recursive=true")).json() == {"flags": [KILL]}
    listed = {"flags": [{"id": "checkout", "url": f"{root}/data/checkout"}]}
    assert (await api.get("data?recursive=TRUE")).json() == listed
    assert (await relay.health())["overrides"] == 1

    defined = (await api.get("defined/checkout")).json()
    assert (await api.get("defined")).json() == {"checkout": defined}
    assert (await api.get("defined/undef?force=true")).status_code == 404

    for _ in range(2):
        deleted = await api.request("DELETE", "data/checkout")
        assert (deleted.status_code, deleted.text) == (200, "")
    assert await value_at(relay) is True


async def test_each_mistake_gets_vespas_error_and_changes_nothing(relay):
    api = Operator(relay)
    await api.set(False)
    text = {"id": "checkout", "rules": [{"value": "true"}]}
    for method, path, body, code, cause in [
        ("GET", "data/undef", "", "BAD_REQUEST", "There is no flag 'undef'"),
        ("DELETE", "data/undef?force=1", "", "BAD_REQUEST", "There is no flag 'undef'"),
        ("PUT", "data/undef", {"id": "undef"}, "BAD_REQUEST", "There is no flag 'undef'"),
        ("PUT", "data/checkout", "", "BAD_REQUEST", "No content to map due to end-of-input"),
        ("PUT", "data/checkout", {}, "BAD_REQUEST", "Flag ID missing"),
        ("PUT", "data/checkout", text, "BAD_REQUEST", "Wrong type of JsonNode: STRING"),
        ("PUT", "data/checkout?force=true", text, "BAD_REQUEST", "Wrong type of JsonNode: STRING"),
        ("PUT", "data/checkout", {"id": "other"}, "BAD_REQUEST", "is not the path's"),
        ("PUT", "data/checkout", KILL | {"rule": []}, "BAD_REQUEST", "unknown field `rule`"),
        ("PUT", "data/checkout", KILL | {"expiresAt": in_secs(-5)}, "BAD_REQUEST", "has passed"),
        ("PUT", "data/checkout?flagSetId=a", KILL | {"flagSetId": "b"}, "BAD_REQUEST", "different"),
        ("DELETE", "data/checkout?flagset=a", "", "BAD_REQUEST", "no parameter 'flagset'"),
        ("GET", "data/%ff", "", "BAD_REQUEST", "not UTF-8"),
        ("GET", "delivery/checkout?wait=nan", "", "BAD_REQUEST", "number of seconds"),
        ("PUT", "data/checkout", KILL | {"reason": "x" * 10**6}, "CONTENT_TOO_LARGE", "is over"),
        ("GET", "nothing", "", "NOT_FOUND", "nothing is served"),
        ("GET", "data/checkout/more", "", "NOT_FOUND", "nothing is served"),
        ("POST", "data/checkout", KILL, "METHOD_NOT_ALLOWED", "this path"),
        ("DELETE", "data", "", "METHOD_NOT_ALLOWED", "this path"),
    ]:
        content = body if body == "" else json.dumps(body)
        error = (await api.request(method, path, content=content)).json()
        assert (error["error-code"], cause in error["message"]) == (code, True), (path, error)
    assert (await api.get("data?recursive=true")).json() == {"flags": [KILL]}


async def test_the_nodes_own_key_guards_the_api_and_leaves_reads_open(relay):
    key_file = relay.state_dir / "operator.key"
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    for key in None, "wrong":
        assert (await relay.get("/flags/v1/data", key=key)).status_code == 401
        put = await relay.request("PUT", "/flags/v1/data/checkout", json=KILL, key=key)
        assert put.status_code == 401
    api = Operator(relay)
    await relay.stop()
    await relay.start()
    await api.set(False)
    assert await value_at(relay) is False


@pytest.mark.parametrize("key", ["a/b c?", "..", "naïve%41"])
async def test_force_makes_up_a_flag_under_any_key_and_a_clear_removes_it(relay, key):
    await Operator(relay).set(5, key, force="true")
    assert await value_at(relay, key) == 5
    await Operator(relay).clear(key, force="true")
    assert key not in (await relay.document())["flags"]


async def test_a_forced_override_is_replaced_and_cleared_once_its_flag_exists(relay, flag_file):
    api = Operator(relay)
    await api.set(False, "later", force="true")
    write_flags(flag_file, {"later": flag("on")})
    await relay.until_serving({"later": "off"})
    await api.set(None, "later")
    assert await value_at(relay, "later") is True
    await api.clear("later")
    assert (await relay.health())["overrides"] == 0


async def test_two_teams_overrides_of_one_key_never_touch(teams, nodes):
    a, b = Operator(teams, "operator-a"), Operator(teams, "operator-b")
    edge = await nodes.start({"uri": teams.uri, "client_secret": "edge-a"})
    await b.set(False, "secret")
    await b.set(False)
    await a.set(False, force="true")
    await until_value(edge, False, key="edge-a")
    await a.clear(force="true")
    await until_value(edge, True, key="edge-a")
    assert [await value_at(teams, key=key) for key in ("edge-a", "edge-b")] == [True, False]
    assert list(edge.state.store.overrides.keys()) == ["checkout"]

    for path in "data", "defined", "effective", "effective/secret", "delivery/secret":
        assert "secret" not in (await a.get(path)).text
    assert (await a.get("data/secret")).json()["message"].startswith("There is no flag")
    assert (await a.request("DELETE", "data/checkout?flagSetId=b")).status_code == 403
    assert (await teams.get("/flags/v1/data", key="edge-a")).status_code == 403
    assert (await b.get("delivery/checkout")).json()["replicas"][0]["nodes"] == []
    assert not (teams.state_dir / "operator.key").exists()


async def test_an_operator_with_no_team_must_name_a_set_or_force_them_all(teams):
    api = Operator(teams, "operator-all")
    assert (await api.request("PUT", "data/checkout", json=KILL)).status_code == 409
    await api.set(False, force="true")
    await Operator(teams, "operator-a").clear()
    assert [await value_at(teams, key=key) for key in ("edge-a", "edge-b")] == [False, False]
    await api.set(True, flagSetId="b")
    assert [await value_at(teams, key=key) for key in ("edge-a", "edge-b")] == [False, True]


async def test_a_damaged_store_stops_the_node(relay):
    await Operator(relay).set(False)
    await relay.stop()
    (relay.state_dir / "overrides.log").write_text("garbage\n")
    with pytest.raises(BadSetting, match=r"overrides\.log is damaged"):
        await relay.start()


async def test_a_write_that_cannot_be_kept_is_refused(relay):
    api = Operator(relay)
    shutil.rmtree(relay.state_dir)
    response = await api.request("PUT", "data/checkout", json=KILL)
    assert (response.status_code, "flag.db" in response.text) == (503, True)
    assert await value_at(relay) is True


async def test_without_zookeeper_writes_point_to_flag_db_which_works(nodes, flag_file, zookeeper):
    relay = await nodes.start(flag_file, overrides={"zookeeper": zookeeper.hosts})
    api = Operator(relay)
    await eventually(lambda: not relay.state.problems.by_subject)
    await api.set(False)
    with zookeeper.client() as vespa:
        assert json.loads(vespa.get("/flags/v1/checkout")[0]) == KILL
    zookeeper.stop()
    await relay.stop()
    await relay.start()
    assert await value_at(relay) is False
    response = await api.request("DELETE", "data/checkout")
    assert (response.status_code, "flag.db" in response.text) == (503, True)
    revived = {"flags": [{"id": "checkout", "rules": [{"value": True}]}]}
    (relay.state_dir / "flag.db").write_text(json.dumps(revived))
    await until_value(relay, True)


async def test_before_there_are_flags_a_team_is_not_told_of_overrides_of_every_set(nodes):
    node = await nodes.start(
        f"grpc://127.0.0.1:{free_port()}",
        teams={"a": {"flag_sets": ["a"]}},
        clients=[
            {"id": "a", "role": "operator", "team": "a", "key_sha256": hash_key("a")},
            {"id": "all", "role": "operator", "key_sha256": hash_key("all")},
        ],
    )
    await Operator(node, "all").set(False, "another-teams", force="true")
    for key, count in ("a", 0), ("all", 1):
        assert len((await Operator(node, key).get("effective")).json()["overrides"]) == count
