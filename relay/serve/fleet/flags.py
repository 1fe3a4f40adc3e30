"""What the fleet shows of flags: the overrides in force, and a list with usage counts."""

import heapq
import math
from collections import Counter
from collections.abc import Callable
from itertools import batched
from typing import Any

import trio

from relay.flags.flag import Flag, canonical
from relay.flags.records import Published
from relay.serve.uses import ITEMS_PER_TURN, UNUSED, Use, uses_by_flag
from relay.state.node import NodeState
from relay.state.overrides import Overrides
from relay.state.view import View

MAX_ROWS = 200  # For more, people search.
MAX_TEXT = 200

_PLACES = ("emergency_file", "store")


def overrides_in_force(overrides: Overrides, view: View, *, reasons: bool) -> list[dict[str, Any]]:
    """Those that the view may know of, newest first."""
    live = (published for published in view.overrides_since(-1) if published.layers)
    newest = heapq.nlargest(MAX_ROWS, live, key=lambda published: published.stamps)
    return [_override(overrides, published, reasons) for published in newest]


def _override(overrides: Overrides, published: Published, reasons: bool) -> dict[str, Any]:
    front = published.layers[0]
    record = overrides.own_record(front)
    reason = record.data.reason if reasons and record and record.data else None
    values = dict.fromkeys(canonical(value).decode() for value in front.data.values())
    return {
        "key": published.key,
        "flag_set": published.flag_set,
        "values": ", ".join(values)[:MAX_TEXT],
        "conditional": bool(front.data.rules and front.data.rules[0].conditions),
        "set_in": _PLACES[front.rank] if record else "parent",
        "reason": reason and reason[:MAX_TEXT],
        "expires_in_secs": front.deadline and math.ceil(front.deadline - overrides.clock()),
    }


ORDERS: dict[str, Callable[[int], int]] = {
    "key": lambda times: 0,
    "most_used": lambda times: -times,
    "least_used": lambda times: times,
}


async def flag_list(state: NodeState, view: View, search: str, order: str) -> dict[str, Any]:
    """The first flags whose key or set has `search` in it. It takes turns with the node's work."""
    uses = await uses_by_flag(state.usage.totals)

    def place(flag: Flag) -> tuple[int, str, str]:
        return ORDERS[order](uses.get(flag.id, UNUSED).times), flag.key, flag.flag_set

    flags, search, matching = list(view), search.casefold(), 0
    first: list[Flag] = []
    for some in batched(flags, ITEMS_PER_TURN, strict=False):
        found = [f for f in some if search in f.key.casefold() or search in f.flag_set.casefold()]
        first = heapq.nsmallest(MAX_ROWS, first + found, key=place)
        matching += len(found)
        await trio.lowlevel.checkpoint()
    return {
        "total": len(flags),
        "matching": matching,
        "flags": [_flag(state, flag, uses.get(flag.id, UNUSED)) for flag in first],
    }


def _flag(state: NodeState, flag: Flag, use: Use) -> dict[str, Any]:
    definition, variants = flag.definition(), Counter[str]()
    for entry in use.entries:
        variants[entry.answer.variant] += entry.times
    return {
        "key": flag.key,
        "flag_set": flag.flag_set,
        "state": definition.get("state"),
        "default_variant": definition.get("defaultVariant"),
        "targeted": bool(definition.get("targeting")),
        "overridden": bool(state.store.overrides.layers(flag.flag_set, flag.key)),
        "evaluations": use.times,
        "variants": dict(variants.most_common(MAX_ROWS)),
        "last_evaluated_secs": None if use.age_secs is None else math.ceil(use.age_secs),
    }
