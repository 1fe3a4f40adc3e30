"""Writing HTTP/1.1 responses. A head is rendered once, and a body is never copied."""

import time
from functools import lru_cache
from http import HTTPStatus
from wsgiref.handlers import format_date_time

from relay.net.headers import encode_headers
from relay.net.http import Headers, Response

_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
BODILESS = frozenset({204, 304})


def render_head(status: int, headers: Headers, length: int | None, *, close: bool) -> bytes:
    return _render(status, tuple(headers), length, close, int(time.time()))


@lru_cache(maxsize=256)
def _render(status: int, headers: Headers, length: int | None, close: bool, now: int) -> bytes:
    lines = [
        b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b"")),
        b"Date: %b" % _date(now),
        *map(b": ".join, encode_headers(headers)),
    ]
    if length is not None and status not in BODILESS:
        lines.append(b"Content-Length: %d" % length)
    if close:
        lines.append(b"Connection: close")
    return b"\r\n".join(lines) + b"\r\n\r\n"


@lru_cache(maxsize=1)
def _date(now: int) -> bytes:
    return format_date_time(now).encode()


def plain_text(status: int, text: str, headers: Headers = ()) -> Response:
    content_type = ("Content-Type", "text/plain; charset=utf-8")
    return Response(status, (content_type, *headers), f"{text}\n".encode())


def last_words(status: int, text: str) -> bytes:
    """A whole response, for a connection that ends with it."""
    response = plain_text(status, text)
    return render_head(status, response.headers, len(response.body), close=True) + response.body
