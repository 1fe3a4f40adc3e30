"""flagd.evaluation's Resolve calls, for providers in RPC mode."""

import functools
from typing import Any

from grpclib import GRPCError, Status

from relay.flags.evaluation import Result
from relay.net.grpc_call import Call
from relay.serve.evaluation.evaluator import Evaluator, Form, not_found, selector_metadata
from relay.serve.routes import GrpcRoute, Route, Unary
from relay.serve.visitor import Visitor
from relay.state.access import Need
from relay.wire import evaluation as wire
from relay.wire.headers import SELECTOR

# Providers turn these back into OpenFeature's error codes.
_STATUS = {
    "PARSE_ERROR": Status.DATA_LOSS,
    "GENERAL": Status.UNKNOWN,
    "INVALID_CONTEXT": Status.RESOURCE_EXHAUSTED,
}


class Resolver:
    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator

    def routes(self) -> list[Route]:
        typed = [
            GrpcRoute(
                f"{service}/Resolve{kind.name}",
                Need.EVALUATE,
                Unary(functools.partial(self._resolve, service, kind)),
            )
            for service in (wire.V1, wire.V2)
            for kind in wire.KINDS
        ]
        return [*typed, GrpcRoute(f"{wire.V1}/ResolveAll", Need.EVALUATE, self._resolve_all)]

    def _resolve(
        self, service: str, kind: wire.Kind, call: Call, data: bytes, visitor: Visitor
    ) -> bytes:
        key, context = wire.read_resolve(data)
        view = visitor.view(call.headers.get(SELECTOR, ""))
        if (result := self._evaluator.one(view, key, context)) is None:
            raise GRPCError(Status.NOT_FOUND, not_found(key))
        if result.error:
            raise GRPCError(_STATUS[result.error], result.details)
        if result.variant is not None and not kind.fits(result.value):
            raise GRPCError(Status.INVALID_ARGUMENT, f"the value does not fit Resolve{kind.name}")
        if service == wire.V1 and _lacks_a_default(result):
            raise GRPCError(Status.NOT_FOUND, f"flag {key[:200]!r} has no default variant")
        return Form(kind.response, view.lens.selector).encode(result)

    async def _resolve_all(self, call: Call, data: bytes, visitor: Visitor) -> None:
        context = wire.read_resolve_all(data)
        view = visitor.view(call.headers.get(SELECTOR, ""))
        selector = view.lens.selector
        parts = await self._evaluator.all(view, context, Form(_part_of_all, selector))
        call.send_nowait(*parts, wire.resolve_all_end(selector_metadata(selector)), last=True)


def _lacks_a_default(result: Result) -> bool:
    """v1 has no way to say "use the default in your code", so to it such a flag is not there."""
    return result.reason == "DEFAULT" and result.variant is None


def _part_of_all(result: Result, metadata: dict[str, Any]) -> bytes:
    return b"" if _lacks_a_default(result) else wire.resolve_all_part(result, metadata)
