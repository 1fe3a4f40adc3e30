"""An `evaluate` key gets values, and no part of a rule, from any route that a node has."""

from contextlib import suppress

import httpx
import trio

from relay.serve.routes import GrpcRoute, OpenGrpcRoute
from tests.evaluation.support import client
from tests.support.grpc_clients import Ended, Grpcio
from tests.support.nodes import flag, write_flags

KEY = {"Authorization": "Bearer browser-key"}
FLAGS = {
    "works": flag(targeting={"if": [{"in": [{"var": "hush-name"}, ["hush-vip"]]}, "off", None]}),
    "unknown": flag(targeting={"hush-operator": []}),
    "dangling": flag(targeting={"$ref": "hush-evaluator"}),
    "astray": flag(targeting={"cat": ["hush-", "variant"]}),
    "mistyped": flag(targeting={"+": [["hush-operand"]]}),
}
STREAM_SECS = 0.2  # How long to listen to a response that has begun and does not end.


async def over_http(node, route, method, key):
    path = f"{route.path}/{key}" if route.below and key else route.path
    said = b""
    async with (
        httpx.AsyncClient(trust_env=False, verify=False, headers=KEY, timeout=None) as web,
        web.stream(method, node.url + path, json={"flagKey": key}) as response,
    ):
        with trio.move_on_after(STREAM_SECS):
            async for part in response.aiter_raw():
                said += part
        return repr(response.headers.raw).encode() + said


async def over_grpc(grpc, route, key):
    request = b"\x0a%c%b" % (len(key), key.encode()) if "/Resolve" in route.path else b""
    async with grpc.call(route.path, request) as call:
        try:
            said = await call.receive()
        except Ended as ended:
            return ended.details.encode()
        with trio.move_on_after(STREAM_SECS), suppress(Ended):
            while True:
                said += await call.receive()
        return said


async def test_no_route_shows_a_rule(nodes, flag_file):
    clients = [client("browser"), client("server", "sdk")]
    node = await nodes.start(write_flags(flag_file, FLAGS), clients=clients)
    assert "hush" in (await node.get("/v1/flags", key="server-key")).text

    said = {}
    async with Grpcio(node, metadata=KEY) as grpc:
        for route in node.node.server.gate.routes:
            if isinstance(route, GrpcRoute | OpenGrpcRoute):
                for key in ["", *FLAGS] if "/Resolve" in route.path else [""]:
                    said[route.path, key] = await over_grpc(grpc, route, key)
                continue
            for method in route.methods:
                for key in ["", *FLAGS] if route.below or method == "POST" else [""]:
                    said[method, route.path, key] = await over_http(node, route, method, key)

    assert [asked for asked, answer in said.items() if b"hush" in answer] == []
    assert b'"value":true' in said["POST", "/evaluate", "works"]
    assert b"DEFAULT" in said["/flagd.evaluation.v2.Service/ResolveBoolean", "works"]
    assert b"this needs sdk" in said["GET", "/v1/flags", ""]
