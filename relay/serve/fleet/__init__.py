"""The fleet: its JSON, the same live over WebSocket, and the page that shows it."""

import functools
import time
from importlib import resources
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

import msgspec
import trio
from grpclib import GRPCError, Status

from relay.net.http import Request, Response, Upgrade
from relay.serve.fleet.flags import ORDERS, flag_list, overrides_in_force
from relay.serve.routes import GET, NOT_CACHED, HttpRoute, OpenHttpRoute, Route, json_response
from relay.serve.sockets import first_message, refuse_a_foreign_origin
from relay.serve.streams import Streams
from relay.serve.visitor import Visitor, credential_of
from relay.state.access import Need
from relay.state.in_force import may_read_reasons
from relay.state.node import NodeState
from relay.state.report import own_report, standing
from relay.state.roster import roster
from relay.state.view import View

if TYPE_CHECKING:
    from relay.net.websocket import WebSocket

LOOK_SECS = 0.25
KEEP_ALIVE_SECS = 3  # The page gives up on a link that misses three.
REST_PER_SEC = 9  # So all who watch a large fleet together take a tenth of the node's time.

_PAGE = {
    "/fleet": ("index.html", "text/html"),
    "/fleet/style.css": ("style.css", "text/css"),
    "/fleet/icon.svg": ("icon.svg", "image/svg+xml"),
    **{
        f"/fleet/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("main", "link", "nodes", "flags", "text")
    },
}
_SAFETY = (
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'",
    ),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
)


class _Hello(msgspec.Struct):
    """A browser can put no header on a WebSocket, and a key in a URL would end up in logs."""

    key: str | None = None


class FleetEndpoints:
    def __init__(self, state: NodeState, streams: Streams, *, private: bool) -> None:
        self._state, self._streams, self._private = state, streams, private
        self._turn = trio.Lock()
        self._rest_until = -float("inf")

    def routes(self) -> list[Route]:
        return [
            HttpRoute("/v1/fleet", GET, Need.OBSERVE, self._nodes, needs_flags=False),
            HttpRoute("/v1/fleet/flags", GET, Need.OBSERVE, self._flags, needs_flags=False),
            OpenHttpRoute("/v1/fleet/live", ["GET"], self._live),
            *(OpenHttpRoute(path, GET, _page) for path in _PAGE),
        ]

    async def _nodes(self, request: Request, visitor: Visitor) -> Response:
        with visitor.holding("", for_nodes=True) as view:
            return json_response(200, msgspec.Raw(await self._describe(visitor, view)))

    async def _flags(self, request: Request, visitor: Visitor) -> Response:
        query = dict(parse_qsl(request.query))
        if (order := query.get("order", "key")) not in ORDERS:
            raise GRPCError(Status.INVALID_ARGUMENT, f"order must be one of {', '.join(ORDERS)}")
        with visitor.holding("", for_nodes=True) as view:
            flags = await flag_list(self._state, view, query.get("search", ""), order)
        return json_response(200, flags)

    async def _live(self, request: Request) -> Upgrade:
        refuse_a_foreign_origin(request)

        async def run(socket: WebSocket) -> None:
            credential = credential_of(request.headers, request.peer, await _key_from(socket))
            visitor = Visitor(self._state, credential, Need.OBSERVE)
            with (
                self._streams.open(visitor, socket, "fleet"),
                visitor.holding("", for_nodes=True) as view,
            ):
                await self._keep_current(socket, visitor, view)

        return Upgrade((), run, text=True)

    async def _keep_current(self, socket: WebSocket, visitor: Visitor, view: View) -> None:
        """Ages grow on the page by themselves, so a quiet fleet costs only keep-alives."""
        told, speak_by = None, 0.0
        while True:
            news = standing(self._state), view.overrides_version
            if news != told or trio.current_time() >= speak_by:
                await socket.send(b"{}" if news == told else await self._describe(visitor, view))
                told, speak_by = news, trio.current_time() + KEEP_ALIVE_SECS
            await trio.sleep(LOOK_SECS)

    async def _describe(self, visitor: Visitor, view: View) -> bytes:
        state, grant = self._state, visitor.grant
        async with self._turn:
            await trio.sleep_until(self._rest_until)
            started = time.thread_time()
            reasons = may_read_reasons(grant, private=self._private)
            described = msgspec.structs.asdict(roster(own_report(state), grant.teams))
            described["overrides"] = overrides_in_force(
                state.store.overrides, view, reasons=reasons
            )
            encoded = msgspec.json.encode(described)
            self._rest_until = trio.current_time() + REST_PER_SEC * (time.thread_time() - started)
        return encoded


async def _key_from(socket: WebSocket) -> str | None:
    hello = await first_message(socket)
    try:
        return msgspec.json.decode(hello, type=_Hello).key
    except ValueError, RecursionError:
        raise GRPCError(Status.INVALID_ARGUMENT, 'first send {"key": "..."}, or {}') from None


async def _page(request: Request) -> Response:
    name, kind = _PAGE[request.path]
    headers = ("Content-Type", f"{kind}; charset=utf-8"), NOT_CACHED, *_SAFETY
    return Response(200, headers, _read(name))


@functools.cache
def _read(name: str) -> bytes:
    return (resources.files(__name__) / "page" / name).read_bytes()
