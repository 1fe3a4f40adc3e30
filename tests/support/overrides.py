"""Short ways to write overrides and the flags under them."""

import json

import trio

from relay.flags.flag import Flag
from relay.flags.vespa import parse_flag_data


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
