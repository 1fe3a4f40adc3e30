"""HTTP/2 DATA frames, made by putting headers between slices of the caller's buffers."""

import struct
from functools import lru_cache

from relay.net.buffers import Buffer

FRAME_HEADER = struct.Struct(">IBI")  # Length and type in one word; flags; stream.


def frame_data(
    out: list[Buffer], stream_id: int, pieces: list[Buffer], size: int, limit: int
) -> int:
    """Append pieces of `size` bytes in all, as frames of `limit`. Return the bytes appended."""
    unframed, room = size, 0  # `room` is what the last header promised and has yet to get.
    for piece in pieces:
        if len(piece) <= room:
            out.append(piece)
            room -= len(piece)
            continue
        if room:
            out.append(memoryview(piece)[:room])
        shared = isinstance(piece, bytes) and len(piece) > 4 * limit
        slices = (_shared_slices if shared else _slices)(piece, room, limit)
        frames: list[Buffer] = [FRAME_HEADER.pack(limit << 8, 0, stream_id)] * (2 * len(slices))
        frames[1::2] = slices
        unframed -= limit * len(slices)
        if unframed < 0:  # The very last frame is short.
            frames[-2] = FRAME_HEADER.pack((limit + unframed) << 8, 0, stream_id)
        out += frames
        room = limit - len(slices[-1])
    return size + FRAME_HEADER.size * -(-size // limit)


def _slices(piece: Buffer, start: int, limit: int) -> list[memoryview]:
    view = memoryview(piece)
    return [view[at : at + limit] for at in range(start, len(view), limit)]


# A fan-out sends one part to stream after stream. Bytes remember their hash, so a look-up is quick.
_shared_slices = lru_cache(maxsize=4)(_slices)
