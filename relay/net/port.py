"""The one port: it accepts, shakes hands, and tells gRPC from HTTP/1.1 by the first bytes.

Each connection is a task, and nothing that goes wrong in one reaches another.
"""

import errno
import logging
import math
import os
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import trio

from relay.net.budget import Budget, Share
from relay.net.errors import explain
from relay.net.grpc_call import GrpcHandler, QuickHandler
from relay.net.grpc_server import GrpcConnection
from relay.net.http import HttpHandler
from relay.net.http2 import PREFACE
from relay.net.http_response import last_words
from relay.net.http_server import HttpConnection
from relay.net.link import Link
from relay.net.listeners import connection_capacity
from relay.net.peer import Peer, join_address
from relay.net.poller import Poller, open_poller

log = logging.getLogger(__name__)

FIRST_REQUEST_SECS = 10  # For the TLS handshake, and the first request or HTTP/2's preface.
REPORT_SECS = 60  # Between two reports of one kind of problem: a misconfigured client retries.
ACCEPTS_PER_TURN = 32  # Some 15 ms of set-up, before the open connections get their turn.
READ_BYTES = 16 * 1024  # Bounds the work that one client can ask for in a turn.

# Every gRPC subscriber answers a fan-out, and none of those answers is urgent. With a poller of
# their own and short turns, they delay neither a probe nor the rest of the fan-out.
GRPC_SOCKETS_PER_TURN = 16

_TLS_HANDSHAKE = b"\x16"  # The first byte of every TLS client, and of no HTTP client.
_TLS_ALERT = b"\x15\x03\x03\x00\x02\x02\x0a"  # Fatal: unexpected message.
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}


class Port:
    def __init__(
        self,
        *,
        http: HttpHandler,
        grpc: GrpcHandler,
        quick_grpc: QuickHandler,
        tls: Callable[[], ssl.SSLContext] | None,
        idle_secs: float,
        max_connections: int | None,
        stall_secs: float,
        on_problem: Callable[[str], None],
    ) -> None:
        """`tls` is asked for each connection, so a new certificate applies at once."""
        self._http = http
        self._grpc, self._quick_grpc = grpc, quick_grpc
        self._tls = tls
        self._idle_secs = idle_secs
        self._stall_secs = stall_secs
        self._max_connections = math.inf if max_connections is None else max_connections
        self._on_problem = on_problem
        self._links: dict[Link, HttpConnection | GrpcConnection | None] = {}
        self._reported_at: dict[str, float] = {}
        self._budget = Budget()
        self._draining = False
        self._grpc_poller: Poller

    @property
    def connections(self) -> int:
        return len(self._links)

    async def serve(
        self,
        listeners: Sequence[trio.SocketListener],
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Serve until cancelled, then close the listeners and every connection."""
        self._max_connections = min(self._max_connections, connection_capacity())
        with ExitStack() as stack:
            # trio's own sockets take a turn of the loop for each accept.
            plain = []
            for listener in listeners:
                stack.enter_context(listener.socket)
                twin = socket.socket(fileno=os.dup(listener.socket.fileno()))
                plain.append(stack.enter_context(twin))
            async with (
                open_poller() as poller,
                open_poller(GRPC_SOCKETS_PER_TURN) as self._grpc_poller,
                trio.open_nursery() as nursery,
            ):
                for sock in plain:
                    nursery.start_soon(self._accept, sock, poller, nursery)
                task_status.started()
                while True:
                    await trio.sleep(min(1, self._idle_secs / 4, self._stall_secs / 4))
                    self._enforce_deadlines()

    def drain(self) -> None:
        """Go on answering, but ask each client to leave once it has its answer."""
        self._draining = True
        for connection in self._links.values():
            if connection is not None:
                connection.drain()

    def _enforce_deadlines(self) -> None:
        now = trio.current_time()
        for link in self._links:
            if link.deadline <= now:
                link.end(TimeoutError())

    async def _accept(self, listener: socket.socket, poller: Poller, nursery: trio.Nursery) -> None:
        listener.setblocking(False)
        while True:
            await trio.lowlevel.wait_readable(listener)
            for _ in range(ACCEPTS_PER_TURN):
                try:
                    sock, address = listener.accept()
                except OSError as error:  # Mostly: none is waiting, or it has already left.
                    if error.errno in _EXHAUSTED:
                        self._report("exhausted", f"cannot accept connections: {error.strerror}")
                        await trio.sleep(0.1)  # They wait in the backlog until some close.
                    break
                link = Link(sock, poller, read_bytes=READ_BYTES)
                if len(self._links) < self._max_connections:
                    self._links[link] = None
                    nursery.start_soon(self._serve, link, join_address(*address[:2]))
                else:
                    self._refuse(link)

    def _refuse(self, link: Link) -> None:
        problem = f"refusing connections: the limit of {self._max_connections} is reached"
        self._report("full", problem)
        with link:
            if self._tls is None:
                link.write(last_words(503, problem))

    async def _serve(self, link: Link, address: str) -> None:
        share = Share(self._budget)
        try:
            with link, suppress(OSError):  # The client has left, or has run out of time.
                link.deadline = trio.current_time() + FIRST_REQUEST_SECS
                if connection := await self._open(link, address, share):
                    self._links[link] = connection
                    if self._draining:
                        connection.drain()
                    await connection.serve()
                    share.resize(0)  # Others need not wait for the goodbye.
                await link.finish()
        except Exception:
            log.exception("the connection from %s failed", address)
        finally:
            share.resize(0)
            del self._links[link]

    async def _open(
        self, link: Link, address: str, share: Share
    ) -> HttpConnection | GrpcConnection | None:
        first = await _peek(link)
        if not first:  # A load balancer's check.
            return None
        if self._tls is None:
            if first.startswith(_TLS_HANDSHAKE):
                self._report("tls", f"{address} sent TLS, but this port is plaintext")
                link.write(last_words(400, "this port is plaintext; use http://"))
                return None
            peer = Peer(address)
        elif not first.startswith(_TLS_HANDSHAKE):
            self._report("plaintext", f"{address} sent plaintext, but this port expects TLS")
            hint = "plaintext was sent to an HTTPS port, which expects TLS; use https://"
            link.write(_TLS_ALERT if first.startswith(PREFACE) else last_words(400, hint))
            return None
        else:
            try:
                session = await link.start_tls(self._tls())
                first = await _peek(link)
            except OSError as error:
                if link.tls is None or isinstance(error, ssl.SSLError):
                    cause = explain(error)
                    problem = f"the TLS handshake with {address} failed: {cause}"
                    self._report(f"handshake {cause.kind}", problem)
                return None
            peer = Peer(address, session.certificate_names(), tls=True)

        limits = {"idle_secs": self._idle_secs, "stall_secs": self._stall_secs}
        if first.startswith(PREFACE):
            link.move_to(self._grpc_poller)
            return GrpcConnection(link, peer, share, self._grpc, self._quick_grpc, **limits)
        return HttpConnection(link, peer, share, self._http, **limits)

    def _report(self, kind: str, problem: str) -> None:
        now = trio.current_time()
        if now - self._reported_at.get(kind, -math.inf) >= REPORT_SECS:
            self._reported_at[kind] = now
            self._on_problem(problem)


async def _peek(link: Link) -> bytes:
    """Look at the first bytes, until they are HTTP/2's preface or cannot become it."""
    first = b""
    while len(first) < len(PREFACE) and PREFACE.startswith(first):
        if not (data := await link.receive()):
            break
        first += data
    link.unread(first)
    return first
