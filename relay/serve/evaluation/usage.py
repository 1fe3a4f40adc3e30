"""GET /v1/usage: which flags are evaluated, at this node and all below it."""

from typing import Any

from relay.flags.flag import FlagId
from relay.net.http import Request, Response
from relay.serve.routes import GET, HttpRoute, Route, json_response
from relay.serve.uses import UNUSED, Use, uses_by_flag
from relay.serve.visitor import Visitor
from relay.state.access import Need
from relay.state.node import NodeState

PATH = "/v1/usage"


class UsageEndpoint:
    def __init__(self, state: NodeState) -> None:
        self._state = state

    def routes(self) -> list[Route]:
        return [HttpRoute(PATH, GET, Need.OBSERVE, self._get)]

    async def _get(self, request: Request, visitor: Visitor) -> Response:
        scope, totals = visitor.grant.scope, self._state.usage.totals
        uses = await uses_by_flag(totals)
        with visitor.holding("", for_nodes=True) as view:
            defined = {flag.id for flag in view}
        # A deleted flag still shows: an edge that was cut off may have been serving it.
        used = {flag_id for flag_id in uses if scope.link is None and scope.sees(flag_id[0])}
        flags = [
            _flag(flag_id, uses.get(flag_id, UNUSED), defined=flag_id in defined)
            for flag_id in sorted(defined | used)
        ]
        return json_response(200, {"flags": flags, "dropped": totals.dropped})


def _flag(flag_id: FlagId, use: Use, *, defined: bool) -> dict[str, Any]:
    flag_set, key = flag_id
    return {
        "key": key,
        "flag_set": flag_set,
        "defined": defined,
        "count": use.times,
        "last_seen_secs": None if use.age_secs is None else int(use.age_secs),
        "answers": [
            {
                "variant": answer.variant,
                "reason": answer.reason,
                "count": times,
                "last_seen_secs": int(age_secs),
            }
            for answer, times, age_secs in sorted(use.entries)
        ],
    }
