"""What an HTTP/1.1 handler is given, and what it may answer."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from relay.net.outlet import Outlet
from relay.net.peer import Peer

if TYPE_CHECKING:
    from relay.net.websocket import WebSocket

MAX_HEAD_BYTES = 16 * 1024
MAX_BODY_BYTES = 1024 * 1024

# Only a head this small is remembered once it is parsed, or a few would take all the memory.
KNOWN_HEAD_BYTES = 2048
KNOWN_HEAD_FIELDS = 32

type Headers = Sequence[tuple[str, str]]
type Takeover = EventStream | Upgrade
type HttpHandler = Callable[[Request], Awaitable[Response | Takeover]]


class Request(msgspec.Struct, frozen=True):
    method: str
    path: str
    """Still percent-encoded."""
    query: str
    headers: Mapping[str, str]
    """Names are in lower case. Repeated fields are joined by commas."""
    body: bytes
    peer: Peer
    too_large: bool = False
    """The body is over the limit and was not read. Answer 413; the connection then closes."""


@dataclass(slots=True)
class Response:
    """The server adds Content-Length and Date, and leaves out the body where HTTP says so."""

    status: int
    headers: Headers = ()
    body: bytes = b""


@dataclass(frozen=True, slots=True)
class EventStream:
    """Answer 200, then each message as it is, until `run` returns or is cancelled by a hang-up."""

    headers: Headers
    run: Callable[[Outlet], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Upgrade:
    """Switch to WebSocket, or answer 426 if the request did not ask for that."""

    headers: Headers
    run: Callable[[WebSocket], Awaitable[None]]
    text: bool = False
    """Whether the messages that we send are text, and so must be UTF-8."""
