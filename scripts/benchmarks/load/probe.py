"""A health probe in a process of its own, so that a busy load generator does not delay it.

The longest that it waits for `/healthz` is an upper bound on the server's longest stall.
"""

import http.client
import select
import sys
import time

from benchmarks.process import LOAD_CORE, Process

PAUSE_SECS = 0.002


class Probe(Process):
    def __init__(self, port: int) -> None:
        command = [sys.executable, "-m", __name__, port]
        super().__init__("the probe", command, core=LOAD_CORE, piped=True)

    def longest_wait(self) -> float:
        """In seconds, since this was last asked."""
        self.tell(b"?")
        return float(self.hear())


def main(port: str) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", int(port))
    longest = 0.0
    while True:
        started = time.perf_counter()
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        longest = max(longest, time.perf_counter() - started)
        if select.select([sys.stdin], [], [], PAUSE_SECS)[0]:
            if not sys.stdin.buffer.read(1):
                return
            print(longest, flush=True)
            longest = 0.0


if __name__ == "__main__":
    main(*sys.argv[1:])
