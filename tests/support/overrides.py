"""Short ways to write overrides, and to see what they do."""

import json
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import trio

from relay.flags.flag import Flag
from relay.flags.vespa import parse_flag_data
from tests.support.nodes import eventually


def data(key="checkout", value=False, **members):
    return parse_flag_data(json.dumps({"id": key, "rules": [{"value": value}]} | members).encode())


def flag(key="checkout", flag_set="", **members):
    definition = {
        "state": "ENABLED",
        "variants": {"on": True, "off": False},
        "defaultVariant": "on",
    }
    if flag_set:
        definition["metadata"] = {"flagSetId": flag_set}
    return Flag.of(key, definition | members)


def front_value(overrides, key="checkout", flag_set=None):
    """The first value of the override that lies in front, or None if there is none."""
    layers = overrides.layers(flag_set, key)
    return next(layers[0].data.values()) if layers else None


async def until(condition):
    with trio.fail_after(60):
        while not condition():
            await trio.sleep(0.01)


def in_secs(secs):
    return (datetime.now(UTC) + timedelta(seconds=secs)).isoformat()


async def value_at(node, flag_key="checkout", **options):
    """The value of a flag that has no targeting, as a node serves it."""
    served = (await node.document(**options))["flags"][flag_key]
    return served["variants"][served["defaultVariant"]]


async def until_value(node, value, flag_key="checkout", **options):
    async def serves():
        assert await value_at(node, flag_key, **options) == value

    await eventually(serves)


class Operator:
    """Uses a node's /flags/v1, by default with the key that the node made."""

    def __init__(self, node, key=None):
        self._node = node
        self._key = key or (node.state_dir / "operator.key").read_text().strip()

    async def request(self, method, path, **options):
        return await self._node.request(method, f"/flags/v1/{path}", key=self._key, **options)

    async def get(self, path):
        return await self.request("GET", path)

    async def set(self, value, key="checkout", members=None, **query):
        body = {"id": key, "rules": [{"value": value}], **(members or {})}
        await self._write("PUT", key, json=body, params=query)

    async def clear(self, key="checkout", **query):
        await self._write("DELETE", key, params=query)

    async def _write(self, method, key, **options):
        path = f"data/{quote(key, safe='').replace('.', '%2E')}"
        response = await self.request(method, path, **options)
        assert response.status_code == 200, response.text
