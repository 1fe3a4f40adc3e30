"""A health probe in a process of its own, so that a busy load generator does not delay it.

The longest that it waits for `/healthz` is an upper bound on the server's longest stall. The wait
ends when the kernel has the answer, since the probe may then queue for the generator's core.
"""

import select
import socket
import struct
import sys
import time

from benchmarks.process import LOAD_CORE, Process

PAUSE_SECS = 0.002

_SO_TIMESTAMPNS = 35  # Linux's. The socket module lacks it.


class Probe(Process):
    def __init__(self, port: int) -> None:
        command = [sys.executable, "-m", __name__, port]
        super().__init__("the probe", command, core=LOAD_CORE, piped=True)

    def longest_wait(self) -> float:
        """In seconds, since this was last asked."""
        self.tell(b"?")
        return float(self.hear())


def _ask(connection: socket.socket) -> float:
    asked = time.time()
    connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: probe\r\n\r\n")
    answer, notes, *_ = connection.recvmsg(4096, socket.CMSG_SPACE(16))
    if not (answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"}\n")):
        raise SystemExit(f"/healthz gave {answer!r}")
    for *_, stamp in notes:  # The kernel takes a moment to start stamping.
        secs, nanos = struct.unpack("ll", stamp)
        return float(secs + nanos / 1e9 - asked)
    return time.time() - asked


def main(port: str) -> None:
    connection = socket.create_connection(("127.0.0.1", int(port)))
    connection.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    longest = 0.0
    while True:
        longest = max(longest, _ask(connection))
        if select.select([sys.stdin], [], [], PAUSE_SECS)[0]:
            if not sys.stdin.buffer.read(1):
                return
            print(longest, flush=True)
            longest = 0.0


if __name__ == "__main__":
    main(*sys.argv[1:])
