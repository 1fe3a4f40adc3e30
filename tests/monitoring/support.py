"""Ways to look at a fleet, and to stand in for a child node."""

import itertools
import json
from contextlib import asynccontextmanager

from relay.state.clients import hash_key
from tests.support.grpc_clients import Grpclib
from tests.support.nodes import eventually
from tests.support.schema import SUBSCRIBE, pb


def client(name, role, team=None):
    """Its key is its name."""
    return {"id": name, "role": role, "key_sha256": hash_key(name)} | (
        {"team": team} if team else {}
    )


async def fleet(node, **options):
    response = await node.get("/v1/fleet", **options)
    assert response.status_code == 200, response.text
    return response.json()


async def until_conditions(node, expected, **options):
    """Wait until exactly these nodes are listed, with these conditions. Returns them by name."""

    async def listed():
        entries = (await fleet(node, **options))["nodes"]
        found = sorted((entry["name"], entry["conditions"]) for entry in entries)
        assert found == sorted(expected.items())
        return {entry["name"]: entry for entry in entries}

    return await eventually(listed)


async def kill_switch(node, flag_key, *, key=None, **members):
    key = key or (node.state_dir / "operator.key").read_text().strip()
    body = {"id": flag_key, "rules": [{"value": False}], **members}
    response = await node.request("PUT", f"/flags/v1/data/{flag_key}", key=key, json=body)
    assert response.status_code == 200, response.text


_IDS = itertools.count()


def edges(count, name="edge-{:05}", **members):
    """Reports of ordinary, healthy edges."""
    ordinary = {"version": "1.0.0", "subscribers": 40, "synced": True}
    return [
        {"id": f"{next(_IDS):016x}", "name": name.format(n), **ordinary, **members}
        for n in range(count)
    ]


@asynccontextmanager
async def stand_in(node, name, *, key=None, **report):
    """A child that applies the first flags, reports once, and then does nothing."""
    hello = pb.FromChild(hello=pb.Hello(node_id=f"id of {name}", name=name))
    async with (
        Grpclib(node, metadata={"x-api-key": key} if key else None) as grpc,
        grpc.call(SUBSCRIBE, hello, end=False) as call,
    ):
        while not (message := pb.FromParent.FromString(await call.receive())).flags.digest:
            pass
        data = json.dumps(report, separators=(",", ":")).encode()
        call.send(pb.FromChild(applied_revision=message.revision, report=data))
        yield call
