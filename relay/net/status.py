"""How a call ends, in gRPC's terms, whichever transport carried it."""

import logging

from grpclib.const import Status
from grpclib.exceptions import GRPCError

log = logging.getLogger(__name__)

# From gRPC's "HTTP to gRPC Status Code Mapping".
_BY_HTTP_STATUS = {
    400: Status.INTERNAL,
    401: Status.UNAUTHENTICATED,
    403: Status.PERMISSION_DENIED,
    404: Status.UNIMPLEMENTED,
    429: Status.UNAVAILABLE,
    502: Status.UNAVAILABLE,
    503: Status.UNAVAILABLE,
    504: Status.UNAVAILABLE,
}
_BY_NUMBER = {str(status.value): status for status in Status}


def status_for_http(http_status: int) -> Status:
    return _BY_HTTP_STATUS.get(http_status, Status.UNKNOWN)


def status_numbered(number: int | str) -> Status:
    return _BY_NUMBER.get(str(number), Status.UNKNOWN)


def stalled() -> GRPCError:
    return GRPCError(Status.RESOURCE_EXHAUSTED, "the client fell behind: it reads too slowly")


def verdict(error: Exception, what: str) -> GRPCError:
    """Turn what a handler raised into what its client is told. Only a GRPCError is intended."""
    if not isinstance(error, ExceptionGroup):
        if isinstance(error, GRPCError):
            # Its frames hold the request, and often the error too: a cycle, and slow to be freed.
            error.__traceback__ = error.__context__ = None
            return error
    elif error.split(GRPCError)[1] is None:
        return verdict(error.exceptions[0], what)
    log.error("the handler of %s failed", what, exc_info=error)
    return GRPCError(Status.INTERNAL, "internal error; see the server's log")
