"""GET /v1/flags: the flags as a flagd document, for anything that polls."""

import functools
import gzip
import hashlib
import time
from datetime import UTC
from email.utils import formatdate, parsedate_to_datetime
from urllib.parse import parse_qs, unquote

import trio
from grpclib import GRPCError, Status

from relay.flags.selector import UnknownFilter
from relay.net.headers import etag_matches
from relay.net.http import Request, Response
from relay.serve.documents import document
from relay.serve.routes import GET, JSON, NOT_CACHED, HttpRoute, Route
from relay.serve.visitor import Visitor, age_headers
from relay.state.access import Need
from relay.state.node import NodeState
from relay.state.view import View
from relay.wire import headers

PATH = "/v1/flags"
GZIP_LEVEL = 3  # Pollers wait while it compresses, so speed counts for more than size.
GZIP_FROM_BYTES = 64  # Below this, gzip's own header is most of the body.

_VARY = ("Vary", "Flagd-Selector, Accept-Encoding, Authorization, X-API-Key")
_NODE = headers.NODE.lower()


class _Gzipped:
    """One version's body, compressed once and off the loop, however many ask for it meanwhile."""

    def __init__(self, view: View) -> None:
        self.body = b""
        self._plain = view.derive(document)
        self._turn = trio.Lock()

    async def make(self) -> bytes:
        async with self._turn:
            if not self.body:
                await trio.to_thread.run_sync(self._compress)
        return self.body

    def _compress(self) -> None:
        self.body = gzip.compress(self._plain, GZIP_LEVEL, mtime=0)


def _etag(view: View) -> str:
    """One tag names the flags in either encoding, and `Vary` keeps caches from mixing them."""
    return f'"{hashlib.sha256(view.derive(document)).hexdigest()[:32]}"'


class FlagsEndpoint:
    def __init__(self, state: NodeState) -> None:
        self._state = state
        self._last_issued = int(time.time())
        """The latest Last-Modified that anyone has been given, perhaps before a restart."""

    def routes(self) -> list[Route]:
        return [HttpRoute(PATH, GET, Need.READ, self._get, below=True)]

    async def _get(self, request: Request, visitor: Visitor) -> Response:
        given = request.headers
        selector = given.get(headers.SELECTOR) or _selector_in(request.path, request.query)
        everything = visitor.view()
        try:
            view = visitor.view(selector) if selector else everything
        except UnknownFilter as error:
            raise GRPCError(Status.NOT_FOUND, str(error)) from None

        # A selector can show a flag that another set's flag hides from the whole.
        changed_last = view if view.version > everything.version else everything
        etag, modified = view.derive(_etag), changed_last.derive(self._modified)
        issued = min(modified, int(time.time()))
        if issued > self._last_issued:
            self._last_issued = issued
        fields = (
            ("ETag", etag),
            _last_modified(issued),
            NOT_CACHED,
            _VARY,
            *age_headers(self._state),
        )
        if _NODE in given:
            fields += self._for_a_node()

        if (tags := given.get("if-none-match")) is not None:
            if etag_matches(tags, etag):
                return Response(304, fields)
        elif (since := given.get("if-modified-since")) and modified <= _seconds(since):
            return Response(304, fields)
        body = view.derive(document)
        if len(body) >= GZIP_FROM_BYTES and _accepts_gzip(given.get("accept-encoding", "")):
            gzipped = view.derive(_Gzipped)
            body = gzipped.body or await gzipped.make()
            return Response(200, (*fields, JSON, ("Content-Encoding", "gzip")), body)
        return Response(200, (*fields, JSON), body)

    def _modified(self, view: View) -> int:
        """The first second that can stand for this version.

        Dates have no fractions, so one that was given out for an earlier version must not do.
        """
        return max(int(view.modified_at), self._last_issued + 1)

    def _for_a_node(self) -> tuple[tuple[str, str], ...]:
        store = self._state.store
        live = store.freshness is not None and store.freshness.live
        path = ",".join(sorted(n for n in store.lineage.value.path if n.isascii() and n.isalnum()))
        return (headers.PATH, path), (headers.LIVE, "true" if live else "false")


def _selector_in(path: str, query: str) -> str:
    """Bytes that are not UTF-8 are kept as surrogates, for the selector's parser to refuse."""
    if segment := path[len(PATH) + 1 :]:
        if "/" in segment:
            raise GRPCError(Status.NOT_FOUND, "a selector is one path segment, so write / as %2F")
        return unquote(segment, errors="surrogateescape")
    return parse_qs(query, errors="surrogateescape").get("selector", [""])[0] if query else ""


@functools.lru_cache(maxsize=64)
def _accepts_gzip(accept_encoding: str) -> bool:
    codings = (item.partition(";") for item in accept_encoding.lower().replace(" ", "").split(","))
    # A weight of zero, however it is spelt, is a refusal.
    wanted = {name: weight.rstrip("0.") != "q=" for name, _, weight in codings}
    return wanted.get("gzip", wanted.get("*", False))


@functools.lru_cache(maxsize=16)
def _last_modified(second: int) -> tuple[str, str]:
    return "Last-Modified", formatdate(second, usegmt=True)


def _seconds(date: str) -> float:
    try:
        parsed = parsedate_to_datetime(date)
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
    except ValueError, OverflowError:
        return 0  # HTTP says to ignore a date that cannot be read.
