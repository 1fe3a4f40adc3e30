"""Reading one HTTP/1.1 request, within limits.

h11 is the only parser, and parsing costs more than answering. But clients send the same few heads
again and again, whatever their bodies, so what h11 made of a head is remembered by its bytes.
"""

from collections.abc import Mapping
from types import MappingProxyType

import h11
import msgspec

from relay.net.budget import SPENT, Share
from relay.net.headers import decode_headers, has_token
from relay.net.http import (
    KNOWN_HEAD_BYTES,
    KNOWN_HEAD_FIELDS,
    MAX_BODY_BYTES,
    MAX_HEAD_BYTES,
    Request,
)
from relay.net.link import Link
from relay.net.peer import Peer

KNOWN_HEADS = 2048  # About 20 MB at worst.

_GO_ON = b"HTTP/1.1 100 Continue\r\n\r\n"


class BadRequest(Exception):
    """The request cannot be read to its end, so its connection cannot go on."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Head(msgspec.Struct, frozen=True):
    method: str
    path: str
    query: str
    headers: Mapping[str, str]
    modern: bool
    """Whether the client speaks HTTP/1.1, and so understands chunks."""
    keep_alive: bool
    length: int
    waits: bool
    """It sends its body only once it is told to go on."""


_known: dict[bytes, Head] = {}


async def read_request(link: Link, data: bytes, peer: Peer, share: Share) -> tuple[Head, Request]:
    """Read the request that begins with `data`. What follows it goes back to the link."""
    end = data.find(b"\r\n\r\n") + 4
    if head := _known.get(data[:end]):
        body, rest = None, data[end:]
    else:
        head, body, rest = await _parse(link, data, share)
    if body is None and head.length <= MAX_BODY_BYTES:
        if len(rest) < head.length:
            rest = await _read_body(link, head, rest, share)
        body, rest = rest[: head.length], rest[head.length :]
    if rest:
        link.unread(rest)
    too_large = body is None or len(body) > MAX_BODY_BYTES
    body = b"" if body is None or too_large else body
    return head, Request(head.method, head.path, head.query, head.headers, body, peer, too_large)


async def _parse(link: Link, data: bytes, share: Share) -> tuple[Head, bytes | None, bytes]:
    """The head, the body if it is in chunks, and the bytes after them."""
    # A parser to each request: to use one again, h11 would have to make the response too.
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
    parser.receive_data(data)
    fed = len(data)
    try:
        while not isinstance(event := parser.next_event(), h11.Request):
            parser.receive_data(more := await _receive(link))
            fed += len(more)
        rest = parser.trailing_data[0]
        if (size := fed - len(rest)) > MAX_HEAD_BYTES:  # h11 limits only an unfinished head.
            raise _head_too_large()
        head = _head(event, waits=parser.they_are_waiting_for_100_continue)
        if "transfer-encoding" in head.headers:
            return head, await _read_chunks(link, parser, share), parser.trailing_data[0]
    except h11.RemoteProtocolError as error:
        if error.error_status_hint == 431:
            raise _head_too_large() from None
        # What h11 quotes after the colon may be a header that holds a key.
        reason = str(error).partition(":")[0]
        raise BadRequest(error.error_status_hint, f"malformed request: {reason}") from None

    if size <= min(len(data), KNOWN_HEAD_BYTES) and len(head.headers) <= KNOWN_HEAD_FIELDS:
        if len(_known) >= KNOWN_HEADS:
            _known.clear()
        _known[data[:size]] = head
    return head, None, rest


def _head(event: h11.Request, *, waits: bool) -> Head:
    headers = decode_headers(event.headers, join=True)
    if "content-length" in headers and "transfer-encoding" in headers:
        raise BadRequest(400, "the request has both Content-Length and Transfer-Encoding")
    path, _, query = event.target.decode().partition("?")
    if not path.startswith("/") and "://" in path:  # The absolute form, as sent to a proxy.
        path = "/" + path.partition("://")[2].partition("/")[2]
    modern = event.http_version >= b"1.1"
    closes = "connection" in headers and has_token(headers["connection"], "close")
    return Head(
        event.method.decode(),
        path,
        query,
        MappingProxyType(headers),
        modern,
        keep_alive=modern and not closes,
        length=int(headers.get("content-length", 0)),
        waits=waits,
    )


async def _read_body(link: Link, head: Head, start: bytes, share: Share) -> bytes:
    if head.waits and not start:
        link.write(_GO_ON)
    body = bytearray(start)
    while len(body) < head.length:
        body += await _receive(link)
        _hold(body, share)
    return bytes(body)


async def _read_chunks(link: Link, parser: h11.Connection, share: Share) -> bytes:
    """The body, or a start of it that is over the limit."""
    if parser.they_are_waiting_for_100_continue and not parser.trailing_data[0]:
        link.write(_GO_ON)
    body = bytearray()
    while len(body) <= MAX_BODY_BYTES:
        match parser.next_event():
            case h11.EndOfMessage():
                break
            case h11.Data(data=chunk):
                body += chunk
                _hold(body, share)
            case _:
                parser.receive_data(await _receive(link))
    return bytes(body)


def _hold(body: bytearray, share: Share) -> None:
    if not share.resize(len(body)):
        raise BadRequest(503, SPENT)


async def _receive(link: Link) -> bytes:
    try:
        if data := await link.receive():
            return data
    except TimeoutError:
        raise BadRequest(408, "the request took too long to arrive") from None
    raise BadRequest(400, "the request is cut short")


def _head_too_large() -> BadRequest:
    return BadRequest(431, f"the request's head is over the limit of {MAX_HEAD_BYTES} bytes")
