"""The gate: every request is routed, let in or refused here, whatever its interface."""

from collections import Counter
from collections.abc import Iterable

import trio
from grpclib import GRPCError, Status

from relay.flags.selector import BadSelector
from relay.net.grpc_call import Call
from relay.net.http import MAX_BODY_BYTES, Request
from relay.serve.routes import (
    Answer,
    GrpcRoute,
    HttpRoute,
    OpenGrpcRoute,
    OpenHttpRoute,
    Route,
    Unary,
    blaming_the_caller,
    plain_refusal,
)
from relay.serve.visitor import Visitor, age_headers, credential_of
from relay.state.clients import Credential
from relay.state.node import NodeState

FIRST_MESSAGE_SECS = 10
# A connection can hold 1,000 calls, so the limit on connections is not enough. This one is for each
# method, so that those open to all cannot crowd out subscribers.
MAX_CALLS = 50_000

type _HttpRoutes = list[HttpRoute | OpenHttpRoute]


class Gate:
    def __init__(self, state: NodeState, routes: Iterable[Route]) -> None:
        self.routes = list(routes)
        self._calls = Counter[str]()
        self._state = state
        self._grpc: dict[str, GrpcRoute | OpenGrpcRoute] = {}
        self._http: dict[str, _HttpRoutes] = {}
        for route in self.routes:
            if isinstance(route, GrpcRoute | OpenGrpcRoute):
                self._grpc[route.path] = route
            else:
                self._http.setdefault(route.path, []).append(route)
        self._prefixes = [
            (f"{path}/", below)
            for path in sorted(self._http, reverse=True)  # Longest first.
            if (below := [route for route in self._http[path] if route.below])
        ]

    async def http(self, request: Request) -> Answer:
        routes = self._http.get(request.path) or self._routes_above(request.path)
        for route in routes:
            if request.method in route.methods:
                break
        else:
            return _no_route(request, routes)
        try:
            if request.too_large:
                raise GRPCError(
                    Status.RESOURCE_EXHAUSTED, f"the body is over {MAX_BODY_BYTES} bytes"
                )
            if isinstance(route, OpenHttpRoute):
                return await route.handler(request)
            key = route.key_in_request(request) if route.key_in_request else None
            credential = credential_of(request.headers, request.peer, key)
            if not self._state.store.loaded.value:
                await self._wait_out_the_start(route, credential)
            return await route.handler(request, self._admit(route, credential))
        except BadSelector as error:
            return route.refuse(request, GRPCError(Status.INVALID_ARGUMENT, str(error)))
        except GRPCError as error:
            response = route.refuse(request, error)
            if response.status == 401:
                response.headers = (*response.headers, ("WWW-Authenticate", 'Bearer realm="relay"'))
            return response

    async def grpc(self, call: Call) -> None:
        route = self._grpc.get(call.path)
        if route is None:
            raise GRPCError(Status.UNIMPLEMENTED, f"there is no method {call.path[:200]!r}")
        if self._calls[route.path] >= MAX_CALLS:
            raise GRPCError(Status.UNAVAILABLE, f"this method has its limit of {MAX_CALLS} calls")
        self._calls[route.path] += 1
        try:
            with blaming_the_caller():
                await self._run(route, call)
            await call.flush()  # It counts for as long as it holds its answer.
        finally:
            self._calls[route.path] -= 1

    def quick_grpc(self, call: Call) -> bool:
        """As `grpc`, if the call is unary, and both its request and the flags are here."""
        route = self._grpc.get(call.path)
        if not isinstance(route, GrpcRoute) or not isinstance(route.handler, Unary):
            return False
        if not self._state.store.loaded.value or (request := call.receive_nowait()) is None:
            return False
        with blaming_the_caller():
            route.handler.respond(call, request, self._admit_call(route, call, request))
        return True

    async def _run(self, route: GrpcRoute | OpenGrpcRoute, call: Call) -> None:
        if (request := call.receive_nowait()) is None:
            request = await _first_message(call)
        if isinstance(route, OpenGrpcRoute):
            await route.handler(call, request)
            return
        if not self._state.store.loaded.value:
            await self._wait_out_the_start(route, _credential(route, call, request))
        await route.handler(call, request, self._admit_call(route, call, request))

    def _admit_call(self, route: GrpcRoute, call: Call, request: bytes) -> Visitor:
        visitor = self._admit(route, _credential(route, call, request))
        call.response_headers = age_headers(self._state)
        return visitor

    async def _wait_out_the_start(self, route: HttpRoute | GrpcRoute, caller: Credential) -> None:
        """flagd exits if its first poll fails, so callers wait for what is about to come."""
        state = self._state
        await state.store.changed.until(
            lambda: (
                state.store.loaded.value
                or state.settled
                or not (route.needs_flags or state.access.may_come_to_know(caller))
            )
        )

    def _admit(self, route: HttpRoute | GrpcRoute, credential: Credential) -> Visitor:
        visitor = Visitor(self._state, credential, route.need)
        if route.needs_flags and not self._state.store.loaded.value:
            raise GRPCError(Status.UNAVAILABLE, "this node has no flags yet; see /health/detail")
        return visitor

    def _routes_above(self, path: str) -> _HttpRoutes:
        return next((routes for prefix, routes in self._prefixes if path.startswith(prefix)), [])


def _no_route(request: Request, routes: _HttpRoutes) -> Answer:
    if not routes:
        return plain_refusal(request, GRPCError(Status.NOT_FOUND, "nothing is served at this path"))
    allowed = ", ".join(method for route in routes for method in route.methods)
    response = routes[0].refuse(
        request, GRPCError(Status.UNIMPLEMENTED, f"this path takes {allowed}")
    )
    response.headers = (*response.headers, ("Allow", allowed))
    return response


def _credential(route: GrpcRoute, call: Call, request: bytes) -> Credential:
    key = route.key_in_request(request) if route.key_in_request else None
    return credential_of(call.headers, call.peer, key)


async def _first_message(call: Call) -> bytes:
    with trio.move_on_after(FIRST_MESSAGE_SECS):
        if (request := await call.receive()) is not None:
            return request
    raise GRPCError(Status.INVALID_ARGUMENT, "the call has no request message")
