"""gRPC messages over HTTP/2 with flow control: all that a server and a client have in common.

h2 makes and reads every frame but outgoing DATA, which is framed here around slices of the
caller's buffers. Frames are made only when the link has no backlog. So a message that is still
queued can be dropped, and the queue is the same few references however slow the peer is.
"""

import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import trio
from grpclib.const import Status
from grpclib.exceptions import GRPCError
from h2.errors import ErrorCodes
from h2.events import DataReceived, Event, StreamEnded
from h2.exceptions import ProtocolError

from relay.net.buffers import SMALL_BYTES, Buffer, take
from relay.net.data_frames import frame_data
from relay.net.h2_insides import CLIENT_WINDOW, SERVER_WINDOW, Machine
from relay.net.link import Link
from relay.signals import Signal

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

TURN_BYTES = 1024 * 1024  # Framed at a time, before the other connections get their turn.
MAX_CONTROL_BYTES = 64 * 1024  # Of answers that the peer does not take, before we stop reading.

_PREFIX = struct.Struct(">BI")  # Before each gRPC message: whether it is compressed; its length.
_SMALL_HEAD = struct.Struct(">IBIBI")  # A DATA frame's header and that prefix.


class Stream:
    """One call's messages, in both directions."""

    def __init__(self, connection: Connection[Any], stream_id: int, limit: int) -> None:
        self.id = stream_id
        self.headers: Mapping[str, str] = {}
        self.received = 0
        """Bytes so far, so that a large message on a slow link counts as a sign of life."""
        self.on_ready: Callable[[], None] | None = None
        self._connection = connection

        self._queue: list[Buffer] = []
        self._queued = 0
        self._in_link = 0  # Framed, but in the link's backlog.
        self._sending = True
        self._sent = Signal()

        self._limit = limit
        self._inbox = bytearray()
        self._wanted = 0  # What the inbox must hold for a waiting `receive` to go on.
        self._window_used = 0
        self._receiving = True
        self._arrived = Signal()

    @property
    def unsent(self) -> int:
        if self._in_link:
            return self._queued + min(self._in_link, self._connection.link.unsent)
        return self._queued

    def _stop_sending(self) -> None:
        """Drop what is queued, and whatever is sent from now on."""
        self._sending = False
        self._queue.clear()
        self._queued = self._in_link = 0
        self._connection.blocked.pop(self, None)
        self._sent.fire()

    def _stop_receiving(self) -> None:
        self._receiving = False
        self._arrived.fire()

    def _on_data(self, data: bytes, window_used: int) -> None:
        self._inbox += data
        self.received += len(data)
        self._window_used += window_used
        if len(self._inbox) < self._wanted:
            self._open_window()
        else:
            self._arrived.fire()

    def _open_window(self) -> None:
        """Let the peer send more. Only a waiting reader does, which is the back-pressure."""
        connection = self._connection
        if self._window_used >= connection.window // 2 and connection.is_open(self.id):
            connection.machine.increment_flow_control_window(self._window_used, self.id)
            self._window_used = 0

    async def _wait_for_message(self) -> None:
        """Until the inbox holds a whole one, or none will come."""
        if not self._receiving or not self._missing():
            await trio.lowlevel.checkpoint()
        while self._receiving and (missing := self._missing()):
            self._open_window()
            self._connection.flush()
            self._wanted = len(self._inbox) + missing
            try:
                await self._arrived.wait()
            finally:
                self._wanted = 0

    def _missing(self) -> int:
        """How many bytes the next message lacks, or its prefix does."""
        if len(self._inbox) < _PREFIX.size:
            return _PREFIX.size - len(self._inbox)
        size: int = _PREFIX.unpack_from(self._inbox)[1]
        self._check_size(size)
        return max(0, _PREFIX.size + size - len(self._inbox))

    def _take_message(self) -> bytes | None:
        if self._missing():
            return None
        compressed, size = _PREFIX.unpack_from(self._inbox)
        end = _PREFIX.size + size
        message = bytes(memoryview(self._inbox)[_PREFIX.size : end])
        del self._inbox[:end]
        return self._decompress(message) if compressed else message

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise GRPCError(
                Status.RESOURCE_EXHAUSTED, f"a message is over the limit of {self._limit} bytes"
            )

    def _decompress(self, message: bytes) -> bytes:
        encoding = self.headers.get("grpc-encoding", "identity")
        if encoding == "identity":
            raise GRPCError(Status.INTERNAL, "a message is compressed, but no encoding is named")
        if encoding != "gzip":
            raise GRPCError(Status.UNIMPLEMENTED, "the only compression supported is gzip")
        inflater = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
        try:
            message = inflater.decompress(message, self._limit + 1)
        except zlib.error:
            raise GRPCError(Status.INTERNAL, "a message is not valid gzip") from None
        self._check_size(len(message))
        if not inflater.eof or inflater.unused_data:
            raise GRPCError(Status.INTERNAL, "a message is not one whole gzip stream")
        return message


class Connection[S: Stream](ABC):
    """Moves bytes between a link, h2 and the streams. Subclasses handle headers and endings."""

    def __init__(self, link: Link, *, client: bool) -> None:
        self.link = link
        self.machine = Machine(client=client)
        self.window = CLIENT_WINDOW if client else SERVER_WINDOW
        self.streams: dict[int, S] = {}
        self.closed = False
        self.blocked: dict[Stream, None] = {}  # Those with bytes queued, longest waiting first.
        self._in_link: list[Stream] = []
        self._window_used = 0
        link.on_drained = self._on_drained

    def on_event(self, event: Event) -> None:
        """Handle one event. Mind that h2's state may already be that after later ones."""
        match event:
            case DataReceived(stream_id=stream_id, flow_controlled_length=used):
                # The connection's window opens at once, so that no stream can block another.
                self._window_used += used
                if self._window_used >= self.window // 2:
                    self.machine.increment_flow_control_window(self._window_used)
                    self._window_used = 0
                if (stream := self.streams.get(stream_id)) and stream._receiving:
                    stream._on_data(event.data, used)
            case StreamEnded(stream_id=stream_id) if stream_id in self.streams:
                self.streams[stream_id]._stop_receiving()

    @abstractmethod
    def after_events(self) -> None:
        """All that arrived together has been handled."""

    @abstractmethod
    def stop(self, error: Exception) -> None:
        """End every call, because the peer broke the protocol."""

    def on_bytes(self, data: bytes) -> None:
        try:
            for event in self.machine.receive(data):
                self.on_event(event)
            self.after_events()
        except ProtocolError as error:
            self.stop(error)  # At once: h2 is in no state to serve another send.
            raise
        if self.link.unsent:
            self.link.pause_reading(self.machine.output_bytes > MAX_CONTROL_BYTES)
        elif self.blocked:
            self._resume()
        else:
            self.flush()

    def flush(self) -> None:
        """Write h2's own frames. Behind a backlog they wait in h2, where they are compact."""
        if self.machine.output_bytes and not self.link.unsent:
            self.link.write(self.machine.data_to_send())

    def send_message(self, stream: Stream, parts: tuple[bytes, ...], more: bool = False) -> None:
        """With `more`, a small one waits for the next `flush`."""
        link, machine = self.link, self.machine
        size = sum(map(len, parts))
        framed = _PREFIX.size + size
        behind = stream._queued or link.unsent
        if size <= SMALL_BYTES and not behind and machine.spend(stream.id, framed, framed):
            head = _SMALL_HEAD.pack(framed << 8, 0, stream.id, 0, size)
            if more:
                machine.add_output(b"".join((head, *parts)))
                return
            control = machine.data_to_send() if machine.output_bytes else b""
            link.write(b"".join((control, head, *parts)))
            if link.unsent:
                stream._in_link = framed
                self._in_link.append(stream)
            return
        stream._queue += (_PREFIX.pack(0, size), *filter(None, parts))
        stream._queued += framed
        self.blocked[stream] = None
        if not behind:
            self._write_queued((stream,))

    def is_open(self, stream_id: int) -> bool:
        return not self.closed and self.machine.is_open(stream_id)

    def reset(self, stream_id: int, code: ErrorCodes) -> None:
        if self.is_open(stream_id):
            self.machine.reset_stream(stream_id, code)

    def close(self) -> None:
        """Write h2's last words, and stop every stream."""
        if output := self.machine.data_to_send():
            self.link.write(output)
        self.closed = True
        self.link.on_drained = None
        for stream in self.streams.values():
            stream._stop_sending()
            stream._stop_receiving()
        self._in_link.clear()
        self.machine.release()

    def _on_drained(self) -> None:
        self.link.pause_reading(False)
        drained, self._in_link = self._in_link, []
        for stream in drained:
            stream._in_link = 0
        finished = [stream for stream in drained if not stream._queued]
        self._resume()
        _announce(finished)

    def _resume(self) -> None:
        _announce(self._write_queued(list(self.blocked)))

    def _write_queued(self, streams: Iterable[Stream]) -> list[Stream]:
        """Write what the windows allow, in one call to the kernel. Return the streams served."""
        link, machine = self.link, self.machine
        total = machine.output_bytes
        buffers: list[Buffer] = [machine.data_to_send()] if total else []
        served = {}
        for stream in streams:
            if total >= TURN_BYTES:
                break
            if size := machine.spend(stream.id, 1, min(stream._queued, TURN_BYTES)):
                pieces = take(stream._queue, size)
                total += frame_data(
                    buffers, stream.id, pieces, size, machine.max_outbound_frame_size
                )
                stream._queued -= size
                served[stream] = size
                del self.blocked[stream]
                if stream._queued:
                    self.blocked[stream] = None  # To the back of the line.
        if total:
            link.write_all(buffers, total)
        if link.unsent:
            for stream, size in served.items():
                stream._in_link = size
            self._in_link += served
        elif total >= TURN_BYTES and self.blocked:
            link.ask_for_turn()
        return list(served)


def _announce(streams: list[Stream]) -> None:
    """Tell those of the streams that have nothing left to send."""
    for stream in streams:
        if stream._sending and not stream._queued and not stream._in_link:
            stream._sent.fire()
            if stream.on_ready is not None:
                stream.on_ready()
