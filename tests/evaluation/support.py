"""Flags, clients and requests that the evaluation tests share."""

import json
from contextlib import asynccontextmanager

import httpx
import trio

from relay.state.clients import hash_key
from tests.support.nodes import PATIENCE_SECS, flag

FLAGS = "/ofrep/v1/evaluate/flags"
STAFF = {"if": [{"ends_with": [{"var": "email"}, "@staff.example"]}, "on", None]}
ANN = {"targetingKey": "ann", "email": "ann@staff.example"}


def valued(value, **more):
    return {"state": "ENABLED", "variants": {"v": value}, "defaultVariant": "v", **more}


SAMPLE = {
    "checkout": flag("on"),
    "staff": flag("off", targeting=STAFF, metadata={"owner": "web", "tier": 2}),
    "disabled": flag("on", state="DISABLED"),
    "no-default": flag(None),
    "broken": flag("on", targeting={"no-such-operator": []}),
    "astray": flag("on", targeting={"cat": ["no-such-", "variant"]}),
    "text": valued(""),
    "count": valued(0),
    "ratio": valued(1.5),
    "layout": valued({"columns": 2, "names": ["a", None], "dense": False}),
}


def client(name, role="evaluate", **more):
    """Settings for a client whose key is its name followed by "-key"."""
    return {"id": name, "role": role, "key_sha256": hash_key(f"{name}-key"), **more}


async def evaluate(node, flag_key="", context=None, **options):
    path = f"{FLAGS}/{flag_key}" if flag_key else FLAGS
    return await node.request("POST", path, json={"context": context or {}}, **options)


async def values(node, context=None, **options):
    response = await evaluate(node, "", context, **options)
    assert response.status_code == 200, response.text
    return {item["key"]: item.get("value") for item in response.json()["flags"]}


@asynccontextmanager
async def refetch_events(node, bulk_response):
    """Follow the stream that a bulk response advertises, with no headers, as a browser does.

    Gives a function that returns the next event's data, the text of a comment, or None at the end.
    """
    [stream] = bulk_response.json()["eventStreams"]
    async with (
        httpx.AsyncClient(trust_env=False, verify=False, timeout=None) as web,
        web.stream("GET", node.url + stream["endpoint"]["requestUri"]) as response,
    ):
        assert response.status_code == 200
        assert response.headers["Content-Type"] == "text/event-stream"
        lines = response.aiter_lines()

        async def next_event():
            with trio.fail_after(PATIENCE_SECS):
                async for line in lines:
                    if line.startswith("data: "):
                        return json.loads(line.removeprefix("data: "))
                    if line.startswith(":"):
                        return line
            return None

        try:
            yield next_event
        finally:
            await lines.aclose()
