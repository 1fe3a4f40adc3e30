"""One client's HTTP/1.1 connection: requests in order, each through the handler.

Waiting for a request is always a checkpoint, so no client can starve another.
"""

import logging
import math

import trio

from relay.net.budget import Share
from relay.net.headers import has_token
from relay.net.http import EventStream, HttpHandler, Request, Response, Takeover, Upgrade
from relay.net.http_request import BadRequest, Head, read_request
from relay.net.http_response import BODILESS, last_words, plain_text, render_head
from relay.net.link import Link
from relay.net.link_outlet import ChunkOutlet, LinkOutlet
from relay.net.peer import Peer
from relay.net.tasks import background

log = logging.getLogger(__name__)


class HttpConnection:
    def __init__(
        self,
        link: Link,
        peer: Peer,
        share: Share,
        handler: HttpHandler,
        *,
        idle_secs: float,
        stall_secs: float,
    ) -> None:
        self._link = link
        self._peer = peer
        self._share = share
        self._handler = handler
        self._idle_secs = idle_secs
        self._stall_secs = stall_secs
        self._draining = False

    def drain(self) -> None:
        """Close after the next response."""
        self._draining = True

    async def serve(self) -> None:
        """Serve until either side is done. Raise OSError if the link fails or times out."""
        link, share = self._link, self._share
        first = True
        while data := await link.receive():
            if not (data := data.lstrip(b"\r\n")):  # Old clients send a blank line too many.
                continue
            if not first:  # For that one, the port has set a deadline.
                link.deadline = trio.current_time() + self._stall_secs
            try:
                head, request = await read_request(link, data, self._peer, share)
            except BadRequest as error:
                link.write(last_words(error.status, str(error)))
                return
            first, link.deadline = False, math.inf
            try:
                answer = await self._handler(request)
                if isinstance(answer, Upgrade):
                    answer = _refuse_upgrade(request) or answer
                close = self._draining or request.too_large or not head.keep_alive
                if isinstance(answer, Response):
                    self._respond(request, answer, close)
            except Exception:
                log.exception("the handler of %s %r failed", request.method, request.path)
                answer, close = plain_text(500, "internal error; see the server's log"), True
                self._respond(request, answer, close)
            if not isinstance(answer, Response):
                await self._take_over(head, request, answer)
                return
            del answer, request, head, data  # An idle connection must not keep them alive.
            if share.size:
                share.resize(0)
            if link.unsent:
                await link.flush(self._stall_secs)
            if close:
                return
            link.deadline = trio.current_time() + self._idle_secs

    def _respond(self, request: Request, response: Response, close: bool) -> None:
        status, body = response.status, response.body
        head = render_head(status, response.headers, len(body), close=close)
        if not body or status in BODILESS or request.method == "HEAD":
            self._link.write(head)
        else:
            self._link.write_all([head, body], len(head) + len(body))

    async def _take_over(self, head: Head, request: Request, takeover: Takeover) -> None:
        if isinstance(takeover, EventStream):
            await self._stream_events(head, takeover)
        else:
            from relay.net.websocket import serve_websocket  # Slow to import, and often unused.

            await serve_websocket(self._link, self._share, request, takeover, self._stall_secs)

    async def _stream_events(self, head: Head, stream: EventStream) -> None:
        link = self._link
        headers = list(stream.headers)
        if not any(name.lower() == "content-type" for name, _ in headers):
            headers.append(("Content-Type", "text/event-stream"))
        if head.modern:  # nginx speaks HTTP/1.0 to its upstreams unless told otherwise.
            headers.append(("Transfer-Encoding", "chunked"))
        link.write(render_head(200, headers, None, close=True))
        if head.method == "HEAD":
            return
        outlet = ChunkOutlet(link) if head.modern else LinkOutlet(link)
        async with background() as nursery:
            link.on_lost = nursery.cancel_scope.cancel
            nursery.start_soon(link.feed, lambda _: False)  # Only to notice a hang-up.
            try:
                await stream.run(outlet)
                whole = not outlet.abandoned
            except Exception:
                log.exception("the event stream at %r failed", head.path)
                whole = False
            finally:
                outlet.abandon()
            if whole:
                if head.modern:
                    link.write(b"0\r\n\r\n")
                await link.flush(self._stall_secs)


def _refuse_upgrade(request: Request) -> Response | None:
    header = request.headers.get
    if (
        request.method == "GET"
        and has_token(header("connection", ""), "upgrade")
        and has_token(header("upgrade", ""), "websocket")
        and header("sec-websocket-version") == "13"
        and header("sec-websocket-key")
    ):
        return None
    offer = [("Upgrade", "websocket"), ("Connection", "Upgrade"), ("Sec-WebSocket-Version", "13")]
    return plain_text(426, "this path speaks only WebSocket", offer)
