"""GET /v1/usage: which flags are evaluated, at this node and all below it."""

from typing import Any

from relay.flags.flag import FlagId
from relay.net.http import Request, Response
from relay.serve.routes import GET, HttpRoute, Route, json_response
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
        with visitor.holding("", for_nodes=True) as view:
            answers: dict[FlagId, list[dict[str, Any]]] = {flag.id: [] for flag in view}
        defined = set(answers)
        for (flag_set, key, variant, reason), times, age_secs in sorted(totals):
            # A deleted flag still shows: an edge that was cut off may have been serving it.
            if (flag_set, key) in defined or (scope.link is None and scope.sees(flag_set)):
                answer = {"variant": variant, "reason": reason, "count": times}
                answer["last_seen_secs"] = int(age_secs)
                answers.setdefault((flag_set, key), []).append(answer)
        flags = [
            {
                "key": key,
                "flag_set": flag_set,
                "defined": (flag_set, key) in defined,
                "count": sum(answer["count"] for answer in given),
                "last_seen_secs": min((answer["last_seen_secs"] for answer in given), default=None),
                "answers": given,
            }
            for (flag_set, key), given in sorted(answers.items())
        ]
        return json_response(200, {"flags": flags, "dropped": totals.dropped})
