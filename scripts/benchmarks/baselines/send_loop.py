"""The kernel's floor: one `send` of ready-made frames to each socket, and no reading. PORT"""

import select
import socket
import sys

from benchmarks import wire
from benchmarks.baselines import control

STATUS_200 = b"\x88"  # In HPACK's static table.
OPENING = wire.frame(wire.SETTINGS, 0, 0) + wire.frame(
    wire.HEADERS, wire.END_HEADERS, 1, STATUS_200
)


def framed(message: bytes) -> bytes:
    data = wire.prefixed(message)
    return b"".join(
        wire.frame(wire.DATA, 0, 1, data[at : at + wire.FRAME_BYTES])
        for at in range(0, len(data), wire.FRAME_BYTES)
    )


def main(port: str) -> None:
    listener = socket.create_server(("127.0.0.1", int(port)), backlog=4096)
    first = OPENING + framed(control.next_message())
    control.acknowledge()
    subscribers = []
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        subscriber, _ = listener.accept()
        subscriber.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        subscriber.sendall(first)
        subscribers.append(subscriber)
    while True:
        frames = framed(control.next_message())
        control.acknowledge()
        control.wait_for_go()
        for subscriber in subscribers:
            subscriber.sendall(frames)


if __name__ == "__main__":
    main(*sys.argv[1:])
