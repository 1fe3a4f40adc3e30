"""GET /ofrep/v1/sse: tells an OFREP client to fetch again. It carries no flags and no values.

A browser's EventSource sends no headers, and a key must not go in a URL, which gets logged. So a
bulk response advertises a URL with a ticket: a hash of the key's hash. A ticket opens only this
stream, on any node that knows the client, and ends with the key.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, urlencode

import trio
from grpclib import GRPCError

from relay.net.http import EventStream, Request, Response
from relay.net.outlet import Outlet
from relay.serve.evaluation.bodies import failure
from relay.serve.evaluation.cors import Cors
from relay.serve.fanout import Fanout, Message, Topic
from relay.serve.routes import NOT_CACHED, OpenHttpRoute, Route, http_status, json_response
from relay.serve.streams import Streams
from relay.serve.visitor import Visitor, age_headers, credential_of
from relay.state.access import Need
from relay.state.node import NodeState
from relay.wire.headers import SELECTOR

PATH = "/ofrep/v1/sse"
KEEP_ALIVE_SECS = 20  # Well inside the minute after which proxies commonly close a quiet response.

_UNBUFFERED = ("X-Accel-Buffering", "no")  # nginx would hold events back.


class _Refetch(Topic):
    """A new stream starts with an event too: flags may have changed since its client fetched."""

    @property
    def head(self) -> int:
        store = self.state.store  # The lineage has the hash version.
        return max(super().head, store.lineage.version, store.loaded.version)

    def messages(self, cursor: int, has_flags: bool) -> Sequence[Message]:
        store = self.state.store
        if not store.loaded.value:
            return []
        inputs = self.view.digest + store.fractional.encode() + store.context.value
        etag = hashlib.sha256(inputs).hexdigest()[:32].encode()
        return [(b'event: message\ndata: {"type":"refetchEvaluation","etag":"%b"}\n\n' % etag,)]


class RefetchStreams:
    def __init__(self, state: NodeState, streams: Streams, fanout: Fanout, cors: Cors) -> None:
        self._state, self._streams, self._fanout, self._cors = state, streams, fanout, cors
        self._tickets: dict[str, str] = {}
        self._tickets_version = -1

    def routes(self) -> list[Route]:
        return [
            OpenHttpRoute(PATH, ["GET"], self._get, refuse=self._refuse),
            self._cors.preflight_route(PATH),
        ]

    def advertisement(self, visitor: Visitor, selector: str) -> dict[str, Any]:
        """An item of `eventStreams`. It has no origin, so it is right behind any proxy."""
        query = {"selector": selector} if selector else {}
        if (key_hash := visitor.credential.key_sha256) and self._key_hash(
            ticket := _ticket(key_hash)
        ):
            query["ticket"] = ticket
        uri = f"{PATH}?{urlencode(query)}" if query else PATH
        return {"type": "sse", "endpoint": {"requestUri": uri}}

    async def _get(self, request: Request) -> EventStream:
        query = {k: v[0] for k, v in parse_qs(request.query, errors="surrogateescape").items()}
        credential = credential_of(request.headers, request.peer)
        if "ticket" in query:
            # An unknown ticket stands for an unknown key, and is refused like one.
            credential = credential._replace(
                key_sha256=self._key_hash(query["ticket"]) or "unknown"
            )
        visitor = Visitor(self._state, credential, Need.EVALUATE)
        selector = request.headers.get(SELECTOR) or query.get("selector", "")
        visitor.view(selector)  # Refuse a bad selector while there is a status to say it with.

        async def run(outlet: Outlet) -> None:
            # SSE cannot say why it ends. The client connects again, and is told then.
            with (
                suppress(GRPCError),
                self._streams.open(visitor, outlet, "ofrep.sse") as stream,
                visitor.holding(selector) as view,
                self._fanout.subscribed(stream, _Refetch(self._state, view)) as subscriber,
            ):
                while True:
                    await trio.sleep(KEEP_ALIVE_SECS)
                    subscriber.say(b": keep-alive\n\n")

        fields = (NOT_CACHED, _UNBUFFERED, *age_headers(self._state), *self._cors.headers(request))
        return EventStream(fields, run)

    def _key_hash(self, ticket: str) -> str | None:
        clients = self._state.access.clients
        if self._tickets_version != clients.version:
            hashes = (each for known in clients.value for each in known.client.key_sha256)
            self._tickets = {_ticket(each): each for each in hashes}
            self._tickets_version = clients.version
        return self._tickets.get(ticket)

    def _refuse(self, request: Request, error: GRPCError) -> Response:
        return json_response(http_status(error), failure(error), self._cors.headers(request))


def _ticket(key_hash: str) -> str:
    return hashlib.sha256(f"{PATH} {key_hash}".encode()).hexdigest()[:32]
