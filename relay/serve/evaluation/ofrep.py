"""OFREP: one flag's value, or all of them, for the context in the request."""

import hashlib
from typing import Any
from urllib.parse import unquote

import msgspec
from grpclib import GRPCError

from relay.flags.evaluation import Result
from relay.net.headers import etag_matches
from relay.net.http import Request, Response
from relay.serve.evaluation.bodies import ContextBody, failure, read_body
from relay.serve.evaluation.cors import Cors
from relay.serve.evaluation.evaluator import Evaluator, Form, not_found, selector_metadata
from relay.serve.evaluation.sse import RefetchStreams
from relay.serve.routes import JSON, NOT_CACHED, HttpRoute, Route, http_status, json_response
from relay.serve.visitor import Visitor, age_headers
from relay.state.access import Need
from relay.state.node import NodeState
from relay.wire.headers import SELECTOR

PATH = "/ofrep/v1/evaluate/flags"

_BODY = msgspec.json.Decoder(ContextBody)
_encode = msgspec.json.encode


def _item(result: Result, metadata: dict[str, Any]) -> bytes:
    if result.error:
        said = {"errorCode": result.error, "errorDetails": result.details}
    else:
        # No value means the default in the caller's code. flagd then leaves the variant out too,
        # on which the Python provider fails.
        said = {"reason": result.reason, "variant": result.variant or ""}
        if result.variant is not None:
            said["value"] = result.value
    return _encode({"key": result.key, **said, "metadata": metadata})


def _listed_item(result: Result, metadata: dict[str, Any]) -> bytes:
    return _item(result, metadata) + b","


def _key_in(request: Request) -> str:
    return unquote(request.path[len(PATH) + 1 :])


class Ofrep:
    def __init__(
        self, state: NodeState, evaluator: Evaluator, cors: Cors, refetch: RefetchStreams
    ) -> None:
        self._state, self._evaluator, self._cors, self._refetch = state, evaluator, cors, refetch

    def routes(self) -> list[Route]:
        return [
            HttpRoute(PATH, ["POST"], Need.EVALUATE, self._post, below=True, refuse=self._refuse),
            self._cors.preflight_route(PATH, below=True),
        ]

    async def _post(self, request: Request, visitor: Visitor) -> Response:
        context = read_body(request.body, _BODY).context or {}
        selector = request.headers.get(SELECTOR, "")
        view = visitor.view(selector)
        fields = (NOT_CACHED, *age_headers(self._state), *self._cors.headers(request))
        if key := _key_in(request):
            if (result := self._evaluator.one(view, key, context)) is None:
                missing = {
                    "key": key,
                    "errorCode": "FLAG_NOT_FOUND",
                    "errorDetails": not_found(key),
                }
                return json_response(404, missing, fields[1:])
            body = Form(_item, view.lens.selector).encode(result)
            return Response(400 if result.error else 200, (JSON, *fields), body)

        rest = {
            "metadata": selector_metadata(view.lens.selector),
            "eventStreams": [self._refetch.advertisement(visitor, selector)],
        }
        items = await self._evaluator.all(view, context, Form(_listed_item, view.lens.selector))
        parts = [memoryview(part) for part in items if part]  # Copied once, as they can be large.
        if parts:
            parts[-1] = parts[-1][:-1]  # No comma after the last item.
        body = b"".join([b'{"flags":[', *parts, b"],", _encode(rest)[1:]])
        # Of the very bytes, since rules may depend on any part of the context, and on the time.
        etag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
        if etag_matches(request.headers.get("if-none-match", ""), etag):
            return Response(304, (("ETag", etag), *fields))
        return Response(200, (JSON, ("ETag", etag), *fields), body)

    def _refuse(self, request: Request, error: GRPCError) -> Response:
        body = {"key": key, **failure(error)} if (key := _key_in(request)) else failure(error)
        return json_response(http_status(error), body, self._cors.headers(request))
