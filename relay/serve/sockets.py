"""How every WebSocket to a node begins."""

from typing import TYPE_CHECKING

import trio
from grpclib import GRPCError, Status

from relay.net.http import Request

if TYPE_CHECKING:
    from relay.net.websocket import WebSocket

HELLO_SECS = 10


def refuse_a_foreign_origin(request: Request) -> None:
    """Browsers let any page open a WebSocket to any host, loopback included."""
    origin = request.headers.get("origin")
    host = request.headers.get("host", "").lower()
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise GRPCError(Status.PERMISSION_DENIED, "pages from other origins may not connect")


async def first_message(socket: WebSocket) -> bytes:
    """Empty if none comes in time."""
    with trio.move_on_after(HELLO_SECS):
        return await socket.receive() or b""
    return b""
