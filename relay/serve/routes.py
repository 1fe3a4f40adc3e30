"""How an interface describes itself to the gate: its paths, and what a caller needs for each.

A handler refuses by raising GRPCError, over HTTP too. The gate turns that into a response.
"""

from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass

import msgspec
from grpclib import GRPCError, Status

from relay.flags.selector import BadSelector
from relay.net.grpc_call import Call
from relay.net.http import Headers, Request, Response, Takeover
from relay.serve.visitor import Visitor
from relay.state.access import Need
from relay.wire.protobuf import BadMessage

type Answer = Response | Takeover
type Route = HttpRoute | OpenHttpRoute | GrpcRoute | OpenGrpcRoute

GET = ("GET", "HEAD")
JSON = ("Content-Type", "application/json")
NOT_CACHED = ("Cache-Control", "private, no-cache")

_HTTP_STATUS = {
    Status.INVALID_ARGUMENT: 400,
    Status.UNAUTHENTICATED: 401,
    Status.PERMISSION_DENIED: 403,
    Status.NOT_FOUND: 404,
    Status.UNIMPLEMENTED: 405,
    Status.ABORTED: 409,
    Status.RESOURCE_EXHAUSTED: 413,
    Status.UNAVAILABLE: 503,
}


def json_response(status: int, body: object, headers: Headers = ()) -> Response:
    safety = ("X-Content-Type-Options", "nosniff")  # Errors quote what the caller sent.
    return Response(status, (JSON, NOT_CACHED, safety, *headers), msgspec.json.encode(body) + b"\n")


def http_status(error: GRPCError) -> int:
    return _HTTP_STATUS.get(error.status, 500)


@contextmanager
def blaming_the_caller() -> Iterator[None]:
    try:
        yield
    except (BadSelector, BadMessage) as error:
        raise GRPCError(Status.INVALID_ARGUMENT, str(error)) from None


def plain_refusal(request: Request, error: GRPCError) -> Response:
    return json_response(http_status(error), {"error": error.message})


@dataclass(frozen=True)
class _Http:
    path: str
    methods: Collection[str]
    _: KW_ONLY
    below: bool = False
    """It also serves the paths under this one."""
    refuse: Callable[[Request, GRPCError], Response] = plain_refusal


@dataclass(frozen=True)
class HttpRoute(_Http):
    need: Need
    handler: Callable[[Request, Visitor], Awaitable[Answer]]
    _: KW_ONLY
    needs_flags: bool = True
    """It waits out start-up, and is answered 503 while there are no flags."""
    key_in_request: Callable[[Request], str | None] | None = None
    """Finds a key that is not in a header."""


@dataclass(frozen=True)
class OpenHttpRoute(_Http):
    """For anyone, so its handler has no way to the flags unless it admits a visitor itself."""

    handler: Callable[[Request], Awaitable[Answer]]


@dataclass(frozen=True)
class Unary:
    """A handler that never waits, so that a call for it needs no task."""

    answer: Callable[[Call, bytes, Visitor], bytes]

    def respond(self, call: Call, request: bytes, visitor: Visitor) -> None:
        call.send_nowait(self.answer(call, request, visitor), last=True)

    async def __call__(self, call: Call, request: bytes, visitor: Visitor) -> None:
        self.respond(call, request, visitor)


@dataclass(frozen=True)
class GrpcRoute:
    path: str
    need: Need
    handler: Callable[[Call, bytes, Visitor], Awaitable[None]]
    """It is given the first message."""
    _: KW_ONLY
    needs_flags: bool = True
    """It waits out start-up, and is answered UNAVAILABLE while there are no flags."""
    key_in_request: Callable[[bytes], str | None] | None = None


@dataclass(frozen=True)
class OpenGrpcRoute:
    path: str
    handler: Callable[[Call, bytes], Awaitable[None]]
