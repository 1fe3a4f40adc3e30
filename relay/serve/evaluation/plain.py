"""POST /evaluate: one flag, with everything in the body, for callers that have no provider."""

from typing import Annotated, Any

import msgspec
from grpclib import GRPCError, Status

from relay.net.http import Request, Response
from relay.serve.evaluation.bodies import BadBody, ContextBody, failure, read_body
from relay.serve.evaluation.cors import Cors
from relay.serve.evaluation.evaluator import Evaluator, not_found
from relay.serve.routes import HttpRoute, Route, http_status, json_response
from relay.serve.visitor import Visitor, age_headers
from relay.state.access import Need
from relay.state.node import NodeState
from relay.wire.headers import SELECTOR

PATH = "/evaluate"


class _Body(ContextBody, kw_only=True):
    key: Annotated[str, msgspec.Meta(min_length=1)] = msgspec.field(name="flagKey")
    client_id: str | None = None
    client_secret: str | None = None


_BODY = msgspec.json.Decoder(_Body)


def _secret_in(request: Request) -> str | None:
    if b"client_secret" not in request.body:
        return None
    return read_body(request.body, _BODY).client_secret


class PlainEvaluation:
    def __init__(self, state: NodeState, evaluator: Evaluator, cors: Cors) -> None:
        self._state, self._evaluator, self._cors = state, evaluator, cors

    def routes(self) -> list[Route]:
        post = HttpRoute(
            PATH,
            ["POST"],
            Need.EVALUATE,
            self._post,
            refuse=self._refuse,
            key_in_request=_secret_in,
        )
        return [post, self._cors.preflight_route(PATH)]

    async def _post(self, request: Request, visitor: Visitor) -> Response:
        body = read_body(request.body, _BODY)
        if body.client_id and visitor.grant.client_id not in (None, body.client_id):
            raise GRPCError(Status.UNAUTHENTICATED, "the key is not that of this client_id")
        context = body.context or {}
        if (user := context.get("bucketingKey")) is not None:
            if not isinstance(user, str):
                raise BadBody("context.bucketingKey must be a string")
            context.setdefault("targetingKey", user)

        view = visitor.view(request.headers.get(SELECTOR, ""))
        result = self._evaluator.one(view, body.key, context)
        status = 200
        said: dict[str, Any] = {"flagKey": body.key, "value": None, "variant": None}
        if result is None:
            status = 404
            said.update(
                reason="ERROR", errorCode="FLAG_NOT_FOUND", errorDetails=not_found(body.key)
            )
        else:
            said.update(value=result.value, variant=result.variant, reason=result.reason)
            if result.error:
                status = 400
                said.update(errorCode=result.error, errorDetails=result.details)
            if result.metadata:
                said["metadata"] = result.metadata
        return json_response(
            status, said, (*age_headers(self._state), *self._cors.headers(request))
        )

    def _refuse(self, request: Request, error: GRPCError) -> Response:
        return json_response(http_status(error), failure(error), self._cors.headers(request))
