"""Probes: alive, ready, and for people, why not. They are open to all and hold no flag data."""

import math
from typing import Any

import trio
from grpclib import GRPCError, Status

from relay import __version__
from relay.net.grpc_call import Call
from relay.net.http import Request, Response
from relay.serve.routes import GET, OpenGrpcRoute, OpenHttpRoute, Route, json_response
from relay.serve.visitor import Visitor, age_headers, credential_of
from relay.state.access import Need
from relay.state.freshness import Freshness, phase
from relay.state.node import NodeState
from relay.state.source import Source
from relay.wire.generated.grpc.health.v1 import HealthCheckRequest, HealthCheckResponse
from relay.wire.generated.grpc.health.v1 import HealthCheckResponseServingStatus as Serving
from relay.wire.protobuf import parse_opening

_SERVICES = {
    "",
    "flagd.sync.v1.FlagSyncService",
    "flagd.evaluation.v1.Service",
    "flagd.evaluation.v2.Service",
    "relay.v1.Relay",
}


class Health:
    def __init__(self, state: NodeState) -> None:
        self._state = state

    def routes(self) -> list[Route]:
        return [
            OpenHttpRoute("/healthz", GET, self._alive),
            OpenHttpRoute("/readyz", GET, self._ready),
            OpenHttpRoute("/health", GET, self._ready),
            OpenHttpRoute("/health/detail", GET, self._detail),
            OpenGrpcRoute("/grpc.health.v1.Health/Check", self._check),
            OpenGrpcRoute("/grpc.health.v1.Health/Watch", self._watch),
        ]

    async def _alive(self, request: Request) -> Response:
        return json_response(200, {"alive": True})

    async def _ready(self, request: Request) -> Response:
        state = self._state
        body = {"ready": state.ready, "state": state.phase, "draining": state.draining}
        return json_response(200 if state.ready else 503, body, age_headers(state))

    async def _detail(self, request: Request) -> Response:
        state, store = self._state, self._state.store
        trusted = self._sees_every_flag(request)
        of_sources = {subject for source in store.sources for subject in source.subjects}
        detail = {
            "name": state.name,
            "version": __version__,
            "role": state.role,
            "state": state.phase,
            "ready": state.ready,
            "draining": state.draining,
            **_age(store.freshness),
            "flags": len(store.flags),
            "subscribers": state.subscribers,
            "overrides": store.overrides.in_force,
            "fractional": store.fractional,
            "sources": [self._source(source, trusted) for source in store.sources],
            "problems": [
                f"{subject}: {problem.message}" if trusted else problem.kind
                for subject, problem in state.problems.by_subject.items()
                if subject not in of_sources
            ],
        }
        if trusted:
            detail["digest"] = store.flags.digest.hex() if store.loaded.value else None
        return json_response(200, detail, age_headers(state))

    def _source(self, source: Source, trusted: bool) -> dict[str, Any]:
        state, errors = self._state, []
        for subject in source.subjects:
            if problem := state.problems.by_subject.get(subject):
                link = f"{subject}: " if len(source.subjects) > 1 else ""
                errors.append(link + problem.message if trusted else problem.kind)
        return {
            "name": source.name,
            "state": phase(source.freshness, trio.current_time(), state.ready_max_age_secs),
            "connected_to": source.connected_to,
            **_age(source.freshness),
            "flags": len(source.flags),
            "last_error": "; ".join(errors) or None,
        }

    def _sees_every_flag(self, request: Request) -> bool:
        try:
            visitor = Visitor(self._state, credential_of(request.headers, request.peer), Need.READ)
        except GRPCError:
            return False
        return visitor.grant.scope.sees_all

    async def _check(self, call: Call, data: bytes) -> None:
        status = self._status(parse_opening(HealthCheckRequest, data).service)
        if status is Serving.SERVICE_UNKNOWN:
            raise GRPCError(Status.NOT_FOUND, "that service is not served here")
        call.response_headers = age_headers(self._state)
        call.send_nowait(bytes(HealthCheckResponse(status)), last=True)

    async def _watch(self, call: Call, data: bytes) -> None:
        service, told = parse_opening(HealthCheckRequest, data).service, None
        while not (self._state.draining and told not in (None, Serving.SERVING)):
            if (status := self._status(service)) is not told:
                await call.send(bytes(HealthCheckResponse(told := status)))
                continue
            with trio.move_on_at(self._too_old_at() if told is Serving.SERVING else math.inf):
                await self._state.store.changed.wait()
        raise GRPCError(Status.UNAVAILABLE, "this node is shutting down")

    def _too_old_at(self) -> float:
        """When the clock alone will end readiness. Anyone may watch, so no watcher may poll."""
        freshness, limit = self._state.store.freshness, self._state.ready_max_age_secs
        if freshness is None or freshness.stale_since is None or limit is None:
            return math.inf
        return freshness.stale_since + limit + 0.01  # At the limit itself it is still ready.

    def _status(self, service: str) -> Serving:
        if service not in _SERVICES:
            return Serving.SERVICE_UNKNOWN
        return Serving.SERVING if self._state.ready else Serving.NOT_SERVING


def _age(freshness: Freshness | None) -> dict[str, Any]:
    return {
        "config_source": freshness and freshness.origin,
        "config_age_secs": freshness and freshness.whole_age(trio.current_time()),
    }
