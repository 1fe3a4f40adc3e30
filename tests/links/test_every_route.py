"""Every route and method that a node has, asked by callers who must learn nothing from it.

The routes come from the gate, so a new interface is walked with no change here.
"""

import itertools
import json
import re
from collections import namedtuple

import pytest
import trio

from relay.serve.routes import GrpcRoute, HttpRoute, OpenGrpcRoute
from relay.state.clients import hash_key
from tests.support.grpc_clients import Ended, Grpclib
from tests.support.links import client, key_of, source, until_status
from tests.support.nodes import eventually, flag, write_flags

OURS, THEIRS, NOBODYS = "flag-of-ours", "their-flag-1", "no-such-flag"
THEIR_SET, NO_SET = "set-of-theirs", "set-of-nobody"
HELLO = b"\x0a\x00"
QUIET_SECS = 0.05  # How long a stream is read once it has answered.
METHODS = ["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PATCH"]

Answer = namedtuple("Answer", "route what status said")


def secret_flag(flag_set, word):
    return flag(
        f"{word}-variant",
        variants={f"{word}-variant": f"{word}-value"},
        targeting={"if": [{"==": [{"var": f"{word}-rule"}, 1]}, f"{word}-variant", None]},
        metadata={"flagSetId": flag_set, "note": f"{word}-note"},
    )


@pytest.fixture(params=["directly", "through a child"])
async def node(request, nodes, tmp_path):
    """It has all that there is to leak: flags, a shared key, a child, counts and an override."""
    flags = [
        secret_flag("set-of-ours", "homely") | {"key": OURS},
        secret_flag("set-of-ours", "homely") | {"key": "shared"},
        secret_flag(THEIR_SET, "arcane") | {"key": THEIRS},
        secret_flag(THEIR_SET, "arcane") | {"key": "shared"},
        secret_flag(THEIR_SET, "arcane") | {"key": "arcane-key"},
    ]
    teams = {"ours": {"flag_sets": ["set-of-ours"]}, "arcane-team": {"flag_sets": [THEIR_SET]}}
    operators = [client("root", "operator"), client("our-operator", "operator", "ours")]
    clients = [
        *operators,
        client("relay", "edge"),
        client("our-edge", "edge", "ours"),
        client("our-app", "sdk", "ours"),
        client("our-page", "evaluate", "ours"),
        client("arcane-client", "edge", "arcane-team"),
    ]
    file = write_flags(tmp_path / "flags.json", flags)
    node = origin = await nodes.start(file, teams=teams, clients=[*clients, client("revoked")])
    if request.param != "directly":
        node = await nodes.start(source("grpc", origin, "relay"), teams=teams, clients=operators)
    await until_status(node, 200, key_of("revoked"))
    origin.reconfigure(clients=clients)
    await until_status(node, 401, key_of("revoked"))

    theirs = await nodes.start(source("grpc", node, "arcane-client"), name="arcane-node")
    await theirs.until_ready()
    await eventually(lambda: node.state.fleet.children)
    path = "/ofrep/v1/evaluate/flags/arcane-key"
    assert (await node.request("POST", path, key=key_of("root"), json={})).status_code == 200
    for key in THEIRS, "arcane-key":
        override = {"id": key, "rules": [{"value": "arcane-override"}], "reason": "arcane-reason"}
        path = f"/flags/v1/data/{key}"
        written = await origin.request("PUT", path, key=key_of("root"), json=override)
        assert written.status_code == 200, written.text
    await node.until_health(overrides=2)
    return node


async def read_to_a_pause(receive):
    """All that comes before the end, or before a pause after the first piece."""
    pieces = []
    with trio.CancelScope() as patience:
        while (piece := await receive()) is not None:
            pieces.append(piece)
            patience.deadline = trio.current_time() + QUIET_SECS
    return b"".join(pieces)


async def ask_http(node, method, target, headers, body):
    fields = {
        "host": "node",
        "connection": "close, upgrade",
        "upgrade": "websocket",
        "sec-websocket-version": "13",
        "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
        "content-type": "application/json",
        "content-length": len(body),
        **headers,
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    async with await trio.open_tcp_stream("127.0.0.1", node.port) as stream:

        async def receive():
            return await stream.receive_some() or None

        await stream.send_all(f"{method} {target} HTTP/1.1\r\n{head}\r\n{body}".encode())
        said = await stream.receive_some()
        if (status := int(said[9:12])) == 101:
            await stream.send_all(b"\x82\x82\0\0\0\0" + HELLO)
            return status, said + await read_to_a_pause(receive)
        with trio.move_on_after(QUIET_SECS if b"event-stream" in said else 30):
            async for more in stream:
                said += more
    return status, said


async def ask_grpc(grpc, path, message, headers):
    async with grpc.call(path, message, metadata=headers) as call:
        status, details = "OK", ""

        async def receive():
            nonlocal status, details
            try:
                return await call.receive()
            except Ended as ended:
                status, details = ended.code, ended.details

        said = await read_to_a_pause(receive)
        return status, said + f"{details} {await call.headers()}".encode()


async def walk(node, key, flag_key=THEIRS, flag_set=THEIR_SET, more=None):
    """Ask each route in each way about a flag and a set. Returns the answers, in a fixed order."""
    given = ({"authorization": f"Bearer {key}"} if key else {}) | (more or {})
    selected = given | {"flagd-selector": f"flagSetId={flag_set}"}
    routes = node.node.server.gate.routes
    answers = {route.path: [] for route in routes}

    def questions(route, headers):
        if isinstance(route, GrpcRoute | OpenGrpcRoute):
            for message in HELLO, b"\x0a%c%b" % (len(flag_key), flag_key.encode()):
                yield route.path, ask_grpc(grpc, route.path, message, headers)
            return
        below = ["/{}", "/data", "/defined", "/data/{}", "/defined/{}"] * route.below
        query = "?recursive=true" + f"&flagSetId={flag_set}" * (headers is selected)
        for method, end in itertools.product(route.methods, ["", *below]):
            body = {"flagKey": flag_key, "context": {}}
            if method == "PUT":
                body = {"id": flag_key, "rules": [{"value": "mine"}]}
            target = route.path + end.format(flag_key) + query
            yield f"{method} {target}", ask_http(node, method, target, headers, json.dumps(body))

    async def ask_in_order(path):
        for route, headers in itertools.product(routes, [given, selected]):
            for what, asking in questions(route, headers) if route.path == path else ():
                status, said = await asking
                answers[path].append(Answer(route, what, status, said))

    async with Grpclib(node) as grpc, trio.open_nursery() as nursery:
        for path in answers:
            nursery.start_soon(ask_in_order, path)
    return [answer for each in answers.values() for answer in each]


async def secrets_of(node, name):
    """The ETags and digests of what one key sees. Asking for them also fills the caches."""
    answers = await walk(node, key_of(name), NOBODYS, NO_SET)
    said = b"".join(answer.said for answer in answers)
    tags = set(re.findall(rb'(?i)\r\netag: (?:W/)?"([^"]+)"', said))
    digests = set(re.findall(rb'"digest":"(\w+)"', said))
    assert tags
    return said, tags | digests | {bytes.fromhex(each.decode()) for each in digests}


def assert_none_shows(answers, words):
    for answer in answers:
        shown = [word for word in words if word in answer.said]
        assert not shown, (answer.what, shown, answer.said)


def is_guarded(answer):
    return isinstance(answer.route, HttpRoute | GrpcRoute)


async def test_a_stranger_is_refused_everywhere_and_learns_nothing(node):
    said, tags = await secrets_of(node, "root")
    words = [b"homely", b"arcane", OURS.encode(), b"set-of-ours", *tags]
    assert all(word in said for word in words[:4]), "the walk has to reach what it looks for"
    for key in None, "relay_wrong", key_of("revoked"), hash_key(key_of("root")):
        answers = await walk(node, key, more={"if-none-match": "*"})
        assert_none_shows(answers, words)
        for answer in filter(is_guarded, answers):
            assert answer.status in (401, "UNAUTHENTICATED"), (answer.what, answer.said)
            assert b"Bearer" in answer.said, "a refusal names the way in"


async def test_no_method_gets_round_the_gate(node):
    paths = {route.path for route in node.node.server.gate.routes if isinstance(route, HttpRoute)}
    for path in paths:
        for method in METHODS:
            status, said = await ask_http(node, method, path, {}, "")
            assert status in (401, 403, 405), (method, path)
            assert b"homely" not in said


async def test_another_teams_flags_might_as_well_not_exist(node):
    _, everyones = await secrets_of(node, "root")
    said, theirs = await secrets_of(node, "arcane-client")
    assert b"arcane-value" in said and b"arcane-override" in said
    hashes = [hash_key(key_of(other)).encode() for other in ("arcane-client", "root", "relay")]
    words = [b"arcane", *hashes, *(everyones ^ theirs)]  # Both have the tag of an empty set.
    before = await node.document(key=key_of("arcane-client"))

    for name in "our-page", "our-app", "our-edge", "our-operator":
        about_nothing = await walk(node, key_of(name), NOBODYS, NO_SET)
        about_theirs = await walk(node, key_of(name))
        about_shared = await walk(node, key_of(name), "shared")
        answers = about_nothing + about_theirs + about_shared
        assert_none_shows(answers, words + [b"homely-rule"] * (name == "our-page"))
        assert_none_shows(about_nothing, [THEIRS.encode(), THEIR_SET.encode()])
        assert any(b"homely-value" in answer.said for answer in about_nothing)
        for real, made_up in zip(about_theirs, about_nothing, strict=True):
            assert real.status == made_up.status, (name, real.what, real.said, made_up.said)
    assert await node.document(key=key_of("arcane-client")) == before


async def test_a_role_opens_its_own_routes_and_those_of_the_roles_before_it(node):
    roles = {"our-page": "evaluate", "our-app": "sdk", "relay": "edge", "root": "operator"}
    allowed = {"evaluate": r"/ofrep|/evaluate|/flagd\.evaluation"}
    allowed["sdk"] = allowed["evaluate"] + r"|/v1/flags|/flagd\.sync"
    allowed["edge"] = allowed["sdk"] + r"|/v1/sync|/relay\.v1"
    allowed["operator"] = "/"
    for name, role in roles.items():
        for answer in filter(is_guarded, await walk(node, key_of(name), NOBODYS, NO_SET)):
            denied = answer.status in (403, "PERMISSION_DENIED")
            assert denied != bool(re.match(allowed[role], answer.route.path)), (role, answer.what)
