"""What the HTTP interfaces share: reading a request's JSON, and OFREP's way to say what failed."""

from typing import Any

import msgspec
from grpclib import GRPCError, Status

from relay.flags.errors import MAX_DEPTH

_TOO_DEEP = f"the body is nested more than {MAX_DEPTH} levels deep"


class BadBody(GRPCError):
    def __init__(self, cause: str) -> None:
        super().__init__(Status.INVALID_ARGUMENT, cause)


class ContextBody(msgspec.Struct, kw_only=True):
    context: dict[str, Any] | None = None


def read_body[B: ContextBody](data: bytes, decoder: msgspec.json.Decoder[B]) -> B:
    """Raises BadBody. No body at all is an empty object, as in flagd."""
    try:
        body = decoder.decode(data or b"{}")
    except RecursionError:
        raise BadBody(_TOO_DEEP) from None
    except ValueError as error:
        raise BadBody(f"the body is not valid: {error}") from None
    if data.count(b"{") + data.count(b"[") > MAX_DEPTH and _is_too_deep(body.context or {}):
        raise BadBody(_TOO_DEEP)
    return body


def _is_too_deep(context: dict[str, Any]) -> bool:
    level: list[Any] = [context]
    for _ in range(MAX_DEPTH - 1):
        level = [
            item
            for outer in level
            for item in (outer.values() if type(outer) is dict else outer)
            if type(item) is dict or type(item) is list
        ]
    return bool(level)


def failure(error: GRPCError) -> dict[str, Any]:
    about_the_body = isinstance(error, BadBody) or error.status is Status.RESOURCE_EXHAUSTED
    code = "INVALID_CONTEXT" if about_the_body else "GENERAL"
    return {"errorCode": code, "errorDetails": error.message}
