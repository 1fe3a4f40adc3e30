"""Reading one HTTP/1.1 request, within limits. h11 is the only parser."""

from dataclasses import dataclass
from types import MappingProxyType

import h11

from relay.net.budget import SPENT, Share
from relay.net.headers import decode_headers, has_token
from relay.net.http import MAX_BODY_BYTES, MAX_HEAD_BYTES, Request
from relay.net.link import Link
from relay.net.peer import Peer


class BadRequest(Exception):
    """The request cannot be read to its end, so its connection cannot go on."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True, slots=True)
class Parsed:
    request: Request
    modern: bool
    """Whether the client speaks HTTP/1.1, and so understands chunks."""
    keep_alive: bool
    raw: bytes | None
    """The request's bytes, if they came in one piece: the same again need no parsing."""


async def read_request(link: Link, data: bytes, peer: Peer, share: Share) -> Parsed:
    """Read the request that begins with `data`. What follows it goes back to the link."""
    # A parser to each request: to use one again, h11 would have to make the response too.
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD_BYTES)
    parser.receive_data(data)
    fed = len(data)
    try:
        while not isinstance(head := parser.next_event(), h11.Request):
            fed += await _read_more(link, parser)
        # h11 holds only an unfinished head to its limit.
        if fed > MAX_HEAD_BYTES and fed - len(parser.trailing_data[0]) > MAX_HEAD_BYTES:
            raise _head_too_large()
        headers = decode_headers(head.headers, join=True)
        if "content-length" in headers and "transfer-encoding" in headers:
            raise BadRequest(400, "the request has both Content-Length and Transfer-Encoding")

        body = bytearray()
        too_large = int(headers.get("content-length", 0)) > MAX_BODY_BYTES
        while not too_large and not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                body += event.data
                too_large = len(body) > MAX_BODY_BYTES
                if not share.resize(len(body)):
                    raise BadRequest(503, SPENT)
                continue
            if parser.they_are_waiting_for_100_continue:
                go_on = h11.InformationalResponse(status_code=100, headers=[], reason="Continue")
                link.write(parser.send(go_on))
            fed += await _read_more(link, parser)
    except h11.RemoteProtocolError as error:
        if error.error_status_hint == 431:
            raise _head_too_large() from None
        # What h11 quotes after the colon may be a header that holds a key.
        reason = str(error).partition(":")[0]
        raise BadRequest(error.error_status_hint, f"malformed request: {reason}") from None

    rest = parser.trailing_data[0]
    link.unread(rest)
    path, _, query = head.target.decode().partition("?")
    if not path.startswith("/") and "://" in path:  # The absolute form, as sent to a proxy.
        path = "/" + path.partition("://")[2].partition("/")[2]
    content = b"" if too_large else bytes(body)
    request = Request(
        head.method.decode(), path, query, MappingProxyType(headers), content, peer, too_large
    )
    modern = head.http_version >= b"1.1"
    closes = too_large or ("connection" in headers and has_token(headers["connection"], "close"))
    raw = data[: fed - len(rest)] if fed == len(data) else None
    return Parsed(request, modern, modern and not closes, raw)


async def _read_more(link: Link, parser: h11.Connection) -> int:
    if not (data := await link.receive()):
        raise BadRequest(400, "the request is cut short")
    parser.receive_data(data)
    return len(data)


def _head_too_large() -> BadRequest:
    return BadRequest(431, f"the request's head is over the limit of {MAX_HEAD_BYTES} bytes")
