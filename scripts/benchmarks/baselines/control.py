"""How a fan-out baseline is driven: it is handed a message, says so, and is then told to send."""

import struct
import sys
from collections.abc import Callable
from functools import partial

from benchmarks.process import Process

_LENGTH = struct.Struct(">I")


def hand_over(baseline: Process, message: bytes) -> Callable[[], None]:
    """Give it the next message. The call that this returns makes it send that."""
    baseline.tell(_LENGTH.pack(len(message)) + message)
    baseline.hear()
    return partial(baseline.tell, b"!")


def next_message() -> bytes:
    (length,) = _LENGTH.unpack(sys.stdin.buffer.read(_LENGTH.size))
    return sys.stdin.buffer.read(length)


def acknowledge() -> None:
    print(flush=True)


def wait_for_go() -> None:
    sys.stdin.buffer.read(1)
