"""Every reach into h2's insides, in one place.

h2 remains the protocol's state machine. This subclass mends what does not suit long-lived gRPC
streams, and lets the busiest frames pass around it while keeping its books. The tests hold it to
the behaviour of an unmodified h2.
"""

import re
import struct
from functools import lru_cache
from typing import Any

import hpack
from h2.config import H2Configuration
from h2.connection import AllowedStreamIDs, ConnectionState, H2Connection, _decode_headers
from h2.errors import ErrorCodes
from h2.events import ConnectionTerminated, Event
from h2.exceptions import FrameTooLargeError, ProtocolError
from h2.settings import SettingCodes, Settings
from h2.stream import StreamInputs, StreamState
from h2.utilities import HeaderValidationFlags, validate_headers
from hyperframe.frame import Frame, GoAwayFrame, SettingsFrame

from relay.net.data_frames import FRAME_HEADER
from relay.net.http import MAX_HEAD_BYTES

type Fields = tuple[tuple[bytes, bytes], ...]

MAX_STREAMS = 1000  # Per connection. Proxies put many subscribers on one.
SERVER_WINDOW = 65_535  # The protocol's default. Requests are small.
CLIENT_WINDOW = 16 * 1024 * 1024  # Lets a snapshot cross an ocean at 100 MB/s.

_MAX_WINDOW = 2**31 - 1
_SMALL_FRAME = struct.Struct(">IBII")  # A frame's header and the first word of its payload.
_PING, _WINDOW_UPDATE = 8 << 8 | 0x6, 4 << 8 | 0x8  # Each with its only valid length.
_PING_ACK = FRAME_HEADER.pack(_PING, 0x1, 0)
_DATA, _HEADERS = 0x0, 0x1
_END_STREAM, _END_HEADERS = 0x1, 0x4
_PLAIN_REQUEST = _HEADERS, _END_HEADERS, ConnectionState.SERVER_OPEN
_RECEIVING = StreamState.OPEN, StreamState.HALF_CLOSED_LOCAL
# HPACK's one-byte references to a table, unless a change of its size follows, which is an error.
_REFERENCES = re.compile(rb"[\x81-\xfe]{1,32}(?![\x20-\x3f])")
_A_REQUEST = HeaderValidationFlags(
    is_client=False, is_trailer=False, is_response_header=False, is_push_promise=False
)


def _settings(*, client: bool, max_streams: int) -> Settings:
    values = {
        SettingCodes.ENABLE_PUSH: 0,
        SettingCodes.MAX_CONCURRENT_STREAMS: max_streams,
        SettingCodes.INITIAL_WINDOW_SIZE: CLIENT_WINDOW if client else SERVER_WINDOW,
        SettingCodes.MAX_HEADER_LIST_SIZE: MAX_HEAD_BYTES,
    }
    return Settings(client, values)


# Our settings never change, so connections share them, which saves each 5 kB. h2 ends the whole
# connection for one stream too many, so it is told of no limit and the server refuses the stream.
_ANNOUNCED = {side: _settings(client=side, max_streams=MAX_STREAMS) for side in (False, True)}
_ENFORCED = {side: _settings(client=side, max_streams=2**31) for side in (False, True)}
_CONFIG = {
    True: H2Configuration(client_side=True),
    False: H2Configuration(
        client_side=False, validate_inbound_headers=False, normalize_inbound_headers=False
    ),
}


def check_request(fields: Fields) -> None:
    """Raise ProtocolError where h2 would. The server does this itself, to remember the result."""
    list(validate_headers(fields, _A_REQUEST))


@lru_cache(maxsize=256)
def _header_block(fields: Fields) -> bytes:
    """It leaves the peer's table alone, so it is the same on every connection."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*f) for f in fields], False)


class _Values(list[int]):
    """Stands in for the deque that h2 keeps for each setting, at a tenth of its size."""

    __slots__ = ()

    def popleft(self) -> int:
        return self.pop(0)


class _Decoder(hpack.Decoder):
    """After a client's first call, its headers are mostly references, which need no decoding."""

    def decode(self, data: bytes, raw: bool = False) -> list[Any]:
        known = found[0] if (found := _REFERENCES.match(data)) else b""
        fields = [self.header_table.get_by_index(byte & 0x7F) for byte in known]
        return [*fields, *super().decode(data[len(known) :], raw)]


class Machine(H2Connection):
    MAX_CLOSED_STREAMS = 2 * MAX_STREAMS  # The default takes 8 MB on a busy connection.

    def __init__(self, *, client: bool) -> None:
        super().__init__(_CONFIG[client])
        self._sweep_at = 0
        if not client:
            self.decoder = _Decoder(self.decoder.max_header_list_size)
        remote: dict[Any, Any] = self.remote_settings._settings
        remote.update({code: _Values(values) for code, values in remote.items()})
        self.local_settings = _ANNOUNCED[client]
        self.initiate_connection()
        self.local_settings = _ENFORCED[client]
        if client:
            self.increment_flow_control_window(CLIENT_WINDOW - self.inbound_flow_control_window)

    @property
    def output_bytes(self) -> int:
        return len(self._data_to_send)

    def receive(self, data: bytes) -> list[Event]:
        """Like `receive_data`, but a PING or a WINDOW_UPDATE may give no event.

        gRPC clients answer every message with those two, and the rest is nearly all requests and
        data. Anything in the least unusual about a frame, and all that follows it, is left to h2.
        """
        parser = self.incoming_buffer
        at, size, events = 0, len(data), list[Event]()
        if not (parser._data or parser._headers_buffer or parser._preamble_len):
            while at + 13 <= size:
                kind, flags, stream_id, increment = _SMALL_FRAME.unpack_from(data, at)
                if kind == _WINDOW_UPDATE:
                    owner = self.streams.get(stream_id) if stream_id else self
                    if owner is None or (stream_id and not self.streams[stream_id].open):
                        break
                    window = owner.outbound_flow_control_window + increment
                    if not 0 < increment <= _MAX_WINDOW or window > _MAX_WINDOW:
                        break
                    owner.outbound_flow_control_window = window
                    at += 13
                elif kind == _PING and not flags and not stream_id and at + 17 <= size:
                    self._data_to_send += _PING_ACK + data[at + 9 : at + 17]
                    at += 17
                elif (end := at + 9 + (kind >> 8)) <= size and (
                    news := self._receive_plain(kind & 0xFF, flags, stream_id, data[at + 9 : end])
                ):
                    events += news
                    at = end
                else:
                    break
            if at == size:
                return events
        events += self.receive_data(data[at:])
        # h2 checks a frame's length only once it holds all of it, which may be 16 MB.
        if len(parser._data) >= 3 and int.from_bytes(parser._data[:3]) > parser.max_frame_size:
            self.close_connection(ErrorCodes.FRAME_SIZE_ERROR)
            raise FrameTooLargeError("a frame is longer than the limit")
        return events

    def answer(self, stream_id: int, fields: Fields, *, end: bool = False) -> None:
        """Like `send_headers`, for a response's headers or trailers that fit one frame."""
        state = self.streams[stream_id].state_machine
        state.process_input(StreamInputs.SEND_HEADERS)
        if end:
            state.process_input(StreamInputs.SEND_END_STREAM)
        block = _header_block(fields)
        if self.encoder.header_table.resized:  # The next block has to acknowledge that.
            block = self.encoder.encode([]) + block
        flags = _END_HEADERS | _END_STREAM if end else _END_HEADERS
        self.add_output(FRAME_HEADER.pack(len(block) << 8 | _HEADERS, flags, stream_id) + block)

    def add_output(self, frames: bytes) -> None:
        self._data_to_send += frames

    def spend(self, stream_id: int, least: int, most: int) -> int:
        """Debit the send windows for DATA that the caller frames. Return the size, or else 0."""
        stream = self.streams[stream_id]
        size = min(most, stream.outbound_flow_control_window, self.outbound_flow_control_window)
        if size < least:  # A window can be negative, after a change of settings.
            return 0
        stream.outbound_flow_control_window -= size
        self.outbound_flow_control_window -= size
        return size

    def is_open(self, stream_id: int) -> bool:
        """Say whether h2 will still make frames for a stream. After an error it makes none."""
        stream = self.streams.get(stream_id)
        alive = self.state_machine.state is not ConnectionState.CLOSED
        return alive and stream is not None and stream.open

    def go_away(self, code: ErrorCodes = ErrorCodes.NO_ERROR, reason: bytes = b"") -> None:
        """Send GOAWAY. Unlike `close_connection`, this lets the open streams finish."""
        frame = GoAwayFrame(0, self.highest_inbound_stream_id, code, reason)
        self._data_to_send += frame.serialize()

    def release(self) -> None:
        """Break h2's reference cycle, so that its memory is freed with no garbage collection."""
        self._frame_dispatch_table.clear()

    def _receive_plain(self, kind: int, flags: int, stream_id: int, payload: bytes) -> list[Event]:
        """Hand a new request or some data straight to its stream. Nothing, for any other frame."""
        state, size = self.state_machine.state, len(payload)
        if state is ConnectionState.CLOSED or size > self.max_inbound_frame_size:
            return []
        is_new = self.highest_inbound_stream_id < stream_id < 2**31
        try:
            if kind == _DATA and flags <= _END_STREAM:
                stream = self.streams.get(stream_id)
                if stream and stream.state_machine.state in _RECEIVING:
                    self._inbound_flow_control_window_manager.window_consumed(size)
                    return stream.receive_data(payload, bool(flags), size)[1]
            elif (kind, flags, state) == _PLAIN_REQUEST and is_new:
                fields = _decode_headers(self.decoder, payload)
                if len(self.streams) >= self._sweep_at:  # h2 would walk them all, every time.
                    self._sweep_at = 2 * self.open_inbound_streams + 8
                stream = self._begin_new_stream(stream_id, AllowedStreamIDs.ODD)
                return stream.receive_headers(fields, False, None)[1]
        except ProtocolError as error:
            self._terminate_connection(error.error_code)
            raise
        return []

    def _receive_settings_frame(self, frame: SettingsFrame) -> tuple[list[Frame], list[Event]]:
        # Unknown settings are to be ignored. h2 would store all 65,536 of them, in 45 MB.
        frame.settings = {code: n for code, n in frame.settings.items() if code in SettingCodes}
        return super()._receive_settings_frame(frame)

    def _receive_goaway_frame(self, frame: GoAwayFrame) -> tuple[list[Frame], list[Event]]:
        # h2 would refuse every later frame, but a graceful GOAWAY is followed by many.
        event = ConnectionTerminated()
        event.error_code = frame.error_code
        event.last_stream_id = frame.last_stream_id
        event.additional_data = frame.additional_data
        return [], [event]
