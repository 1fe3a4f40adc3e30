"""One TCP connection, with or without TLS.

Writes never block and never raise. They keep their order, and each is whole: no cancellation can
leave half a frame on the wire. It is the reader who learns that the peer has gone. The task that
owns the link reads with `receive` or `feed`, and the socket is read only while it does.
"""

import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE
from typing import Self

import trio

from relay.net.buffers import Buffer, take
from relay.net.poller import Poller
from relay.net.tasks import wait_sent
from relay.net.tls_session import TlsSession
from relay.signals import Signal

MAX_BUFFERS = 1024  # IOV_MAX: what one sendmsg takes.
SEAL_BYTES = 64 * 1024  # Encrypted at a time, and so the most that a stalled peer holds of its own.
SEALS_PER_TURN = 16  # About a millisecond of work, before the other connections get theirs.
LINGER_SECS = 2  # Long enough for the last bytes to cross the world and be read.

_OPTIONS = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    # A peer that vanished is noticed within two minutes, and NAT tables stay warm.
    (socket.IPPROTO_TCP, getattr(socket, "TCP_KEEPIDLE", 0x10), 60),  # macOS: TCP_KEEPALIVE.
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 4),
    # Left alone, the kernel queues 4 MB for a stalled peer. This much still takes a typical
    # snapshot in one call. Some Python builds for Linux lack the constant.
    (socket.IPPROTO_TCP, getattr(socket, "TCP_NOTSENT_LOWAT", 25), 512 * 1024),
]


class Link:
    def __init__(self, sock: socket.socket, poller: Poller, *, read_bytes: int) -> None:
        sock.setblocking(False)
        for option in _OPTIONS:
            with suppress(OSError):  # The peer has gone already, or the kernel lacks the option.
                sock.setsockopt(*option)
        self.tls: TlsSession | None = None
        self.unsent = 0
        self.deadline = math.inf
        """When to give up on the peer. The port enforces it, for far less than a timer costs."""
        self.on_drained: Callable[[], None] | None = None
        """Called when a backlog has gone, never from inside a write."""
        self.on_lost: Callable[[], None] | None = None
        """Called when the peer proves to have gone, perhaps from inside a write."""

        self._socket = sock
        self._poller = poller
        self._events = 0
        self._closed = False

        self._wire = b""  # Goes out first, and as it is.
        self._queue: list[Buffer] = []  # Follows, and is encrypted only when its turn comes.
        self._drained = Signal()
        self._turn_wanted = False

        self._read_bytes = read_bytes
        self._unread = b""
        self._reader: trio.lowlevel.Task | None = None
        self._consumer: Callable[[bytes], bool | None] | None = None
        self._paused = False
        self._ended = False
        self._error: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self.on_drained = self.on_lost = self._error = None
        self._discard_output()
        self.end()
        self._socket.close()

    # Writing

    def write(self, data: bytes) -> None:
        """Write a small piece. This is `write_all`, less the bookkeeping."""
        if self.unsent:
            self.write_all([data], len(data))
            return
        try:
            if self.tls is not None:
                data = self.tls.encrypt(data)
            sent = self._socket.send(data)
        except BlockingIOError:
            sent = 0
        except OSError:
            self._discard_output()
            return
        if sent < len(data):
            self._wire = data[sent:]
            self.unsent = len(self._wire)
            self._watch()

    def write_all(self, buffers: list[Buffer], size: int) -> None:
        """Write buffers that hold `size` bytes in all, without copying them."""
        backlog = self.unsent
        self._queue += buffers
        self.unsent += size
        if not backlog:
            self._send()
            if self.unsent:
                self._watch()

    def ask_for_turn(self) -> None:
        """Have `on_drained` called soon, even if there is no backlog."""
        self._turn_wanted = True
        self._watch()

    async def flush(self, stall_secs: float) -> None:
        """Wait until the kernel has everything. Raise TimeoutError if the peer stalls."""
        if not await wait_sent(lambda: self.unsent, self._drained, stall_secs):
            raise TimeoutError("the peer stopped reading")

    async def finish(self) -> None:
        """Say goodbye and wait briefly for the peer's.

        Closing a socket that has unread input resets it, which can destroy our last words.
        """
        self.on_drained = self.on_lost = None
        with trio.move_on_after(LINGER_SECS), suppress(OSError):
            await self.flush(math.inf)
            if self.tls is not None:
                tls, self.tls = self.tls, None
                self.write(tls.goodbye())
            self._socket.shutdown(socket.SHUT_WR)
            self.deadline, self._error = math.inf, None
            self._ended = self._paused = False
            await self.feed(lambda _: False)

    def _send(self) -> None:
        try:
            for _ in range(SEALS_PER_TURN):
                if self.tls is not None and self._queue and not self._wire:
                    plain = b"".join(take(self._queue, SEAL_BYTES))
                    self._wire = self.tls.encrypt(plain)
                    self.unsent += len(self._wire) - len(plain)
                if not self._wire:
                    break
                sent = self._socket.send(self._wire)
                self.unsent -= sent
                self._wire = self._wire[sent:]
                if self._wire:
                    return
            if self.tls is None and self._queue:
                sent = self._socket.sendmsg(self._queue[:MAX_BUFFERS])
                self.unsent -= sent
                if self.unsent:
                    take(self._queue, sent)
                else:
                    self._queue.clear()
        except BlockingIOError:
            pass
        except OSError:
            self._discard_output()

    def _discard_output(self) -> None:
        # Reading goes on: what the peer said before it left often tells why.
        self._wire, self.unsent = b"", 0
        self._queue.clear()
        self._drained.fire()
        if self.on_lost is not None:
            self.on_lost()

    # Reading

    async def receive(self) -> bytes:
        """Return the next bytes, or b"" at the end. Raise OSError if the link failed."""
        if self._unread or self._ended:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.wait_task_rescheduled(self._park())
        data, self._unread = self._unread, b""
        if not data and self._error is not None:
            raise self._error
        return data

    async def feed(self, consumer: Callable[[bytes], bool | None]) -> bool:
        """Have `consumer` called with all that arrives, with no task switch.

        Return True as soon as it does, or False at the end of input. What it raises, or
        `on_drained` does, is raised here.
        """
        if self._unread:
            data, self._unread = self._unread, b""
            if consumer(data):
                return True
            del data  # This frame may live for days.
        if not self._ended:
            self._consumer = consumer
            try:
                await trio.lowlevel.wait_task_rescheduled(self._park())
                if self._consumer is None:
                    return True
            finally:
                self._consumer = None
        if self._error is not None:
            raise self._error
        return False

    def unread(self, data: bytes) -> None:
        """Put bytes back, to be read again."""
        self._unread = data + self._unread

    def pause_reading(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused = paused
            self._watch()

    def end(self, error: Exception | None = None) -> None:
        """End the input here, as if the peer had, or with an error. Writing still works."""
        if not self._ended:
            self._ended, self._error = True, error
            self._wake_reader()
            if self.on_lost is not None:
                self.on_lost()
        self._watch()

    async def start_tls(
        self, context: ssl.SSLContext, server_name: str | None = None
    ) -> TlsSession:
        """Shake hands as the client of `server_name`, or as a server."""
        session = TlsSession(context, server_name)

        def shake_hands(received: bytes) -> bool:
            try:
                return session.shake_hands(received)
            finally:  # After a failure, the output is the alert that tells the peer why.
                output = session.output()
                self._wire += output
                self.unsent += len(output)
                self._send()
                self._watch()

        if server_name is not None:
            shake_hands(b"")
        if not await self.feed(shake_hands):
            raise ssl.SSLEOFError("the peer hung up during the TLS handshake")
        self.tls = session
        self._unread = session.decrypt(b"")
        if session.ended:
            self.end()
        return session

    def _park(self) -> Callable[[object], trio.lowlevel.Abort]:
        self._reader = trio.lowlevel.current_task()
        if not self._events & EVENT_READ:
            self._watch()
        return self._unpark

    def _unpark(self, _: object) -> trio.lowlevel.Abort:
        self._reader = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _wake_reader(self) -> None:
        if self._reader is not None:
            trio.lowlevel.reschedule(self._reader)
            self._reader = None

    # The poller's side

    def move_to(self, poller: Poller) -> None:
        if self._events:
            self._poller.watch(self._socket, self._events, 0, self._ready)
        self._poller, self._events = poller, 0
        self._watch()

    def _watch(self) -> None:
        events = 0
        if self._reader is not None and not self._paused:
            events |= EVENT_READ
        if (self.unsent or self._turn_wanted) and not self._closed:
            events |= EVENT_WRITE
        if events != self._events:
            self._poller.watch(self._socket, self._events, events, self._ready)
            self._events = events

    def _ready(self, events: int) -> None:
        try:
            if events & EVENT_WRITE:
                self._writable()
            if events & EVENT_READ:
                self._readable()
        except Exception as error:  # It is for the task that owns this link, and for no other.
            self.end(error)

    def _writable(self) -> None:
        self._send()
        if not self.unsent:
            self._turn_wanted = False
            self._drained.fire()
            if self.on_drained is not None:
                self.on_drained()
            self._watch()

    def _readable(self) -> None:
        if self._reader is None or self._paused:
            # Interest is dropped only now, since a reader is mostly back before more arrives.
            self._watch()
            return
        try:
            data = self._socket.recv(self._read_bytes)
        except BlockingIOError:
            return
        ended = not data
        if self.tls is not None and data:
            data = self.tls.decrypt(data)
            ended = self.tls.ended
        if data:
            if self._consumer is None:
                self._unread = data
                self._wake_reader()
            elif self._consumer(data):
                self._consumer = None
                self._wake_reader()
        if ended:
            self.end()
