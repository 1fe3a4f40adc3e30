"""HTTP/1.1 load, through wrk, and single requests to check an answer before it is timed."""

import contextlib
import http.client
import json
import shutil
import signal
import ssl
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Self

from benchmarks import Failure, Missing
from benchmarks.process import PATIENCE_SECS, Process

CONNECTIONS = 32

# `%d` in the body or a header becomes the request's number. Without one, wrk repeats its bytes.
_SCRIPT = """
local count = 0
local function numbered()
  count = count + 1
  local filled = {}
  for name, value in pairs(headers) do filled[name] = value:format(count) end
  return wrk.format(method, nil, filled, body and body:format(count))
end
if varies then request = numbered else wrk.method, wrk.headers, wrk.body = method, headers, body end
function done(summary)
  local e = summary.errors
  print(summary.requests, summary.duration, summary.bytes,
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


@dataclass(frozen=True)
class Request:
    path: str
    method: str = "GET"
    headers: Mapping[str, str] = field(default_factory=dict)
    body: str | None = None

    def numbered(self, number: int) -> Request:
        headers = {name: value.replace("%d", str(number)) for name, value in self.headers.items()}
        body = self.body and self.body.replace("%d", str(number))
        return Request(self.path, self.method, headers, body)


READY = Request("/readyz")


@dataclass(frozen=True)
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


@dataclass(frozen=True)
class Rate:
    per_second: float
    cpu: float  # The server's, per request.

    @classmethod
    def median(cls, rates: Sequence[Rate]) -> Rate:
        return cls(median(r.per_second for r in rates), median(r.cpu for r in rates))

    def figures(self) -> dict[str, float]:
        return {"requests/s": self.per_second, "CPU µs each": self.cpu * 1e6}


def fetch(
    port: int, request: Request, *, expect: int | None = 200, tls: ssl.SSLContext | None = None
) -> Response:
    connection = (
        http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE_SECS, context=tls)
        if tls
        else http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECS)
    )
    with contextlib.closing(connection):
        connection.request(request.method, request.path, request.body, request.headers)
        reply = connection.getresponse()
        response = Response(reply.status, reply.headers, reply.read())
    if expect not in (None, response.status):
        raise Failure(
            f"{request.path} gave {response.status}, not {expect}: {response.body!r:.200}"
        )
    return response


def answers(port: int, request: Request, tls: ssl.SSLContext | None = None) -> bool:
    try:
        return fetch(port, request, expect=None, tls=tls).status == 200
    except ConnectionError:
        return False


class Wrk:
    """wrk, running from now for `secs`. It shares the load generator's core."""

    def __init__(self, child: subprocess.Popen[str]) -> None:
        self.child = child

    @classmethod
    @contextlib.contextmanager
    def running(
        cls, port: int, request: Request, secs: int, connections: int = CONNECTIONS
    ) -> Iterator[Self]:
        if not (wrk := shutil.which("wrk")):
            raise Missing("wrk is not installed")
        headers = {"Host": "127.0.0.1", **request.headers}
        table = ", ".join(f"[{json.dumps(k)}] = {json.dumps(v)}" for k, v in headers.items())
        with tempfile.NamedTemporaryFile("w", suffix=".lua") as script:
            script.write(
                f"local method, headers = {json.dumps(request.method)}, {{{table}}}\n"
                f"local body = {json.dumps(request.body) if request.body else 'nil'}\n"
                f"local varies = {json.dumps(request.numbered(0) != request)}\n{_SCRIPT}"
            )
            script.flush()
            options = ["-t1", f"-c{connections}", f"-d{secs}s", f"--timeout={PATIENCE_SECS}s"]
            command = [wrk, *options, "-s", script.name, f"http://127.0.0.1:{port}{request.path}"]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
                try:
                    yield cls(child)
                finally:
                    child.kill()

    def stop(self) -> tuple[int, float, int]:
        self.child.send_signal(signal.SIGINT)
        return self.result()

    def result(self) -> tuple[int, float, int]:
        """Wait for its end. Requests answered, seconds taken and bytes read."""
        output = self.child.communicate()[0]
        if self.child.returncode:
            raise Failure(f"wrk exited with {self.child.returncode}")
        requests, micros, size, errors = map(float, output.splitlines()[-1].split())
        if errors or not requests:
            raise Failure(f"wrk counted {errors:.0f} errors in {requests:.0f} requests")
        return int(requests), micros / 1e6, int(size)


def rate(
    server: Process,
    request: Request,
    secs: int,
    *,
    expect: int = 200,
    port: int = 0,
    connections: int = CONNECTIONS,
) -> Rate:
    with _loaded(server, request, secs, expect=expect, port=port, connections=connections) as end:
        return end()


def rates_together(loads: Sequence[tuple[Process, Request]], secs: int, expect: int) -> list[Rate]:
    """The servers share their core, so each request's CPU is measured in the same conditions."""
    with contextlib.ExitStack() as stack:
        ends = [stack.enter_context(_loaded(*load, secs, expect=expect)) for load in loads]
        return [end() for end in ends]


@contextlib.contextmanager
def _loaded(
    server: Process,
    request: Request,
    secs: int,
    *,
    expect: int,
    port: int = 0,
    connections: int = CONNECTIONS,
) -> Iterator[Callable[[], Rate]]:
    """Yields a call that waits for the load to end."""
    port = port or server.port
    body = len(fetch(port, request.numbered(0), expect=expect).body)

    def end() -> Rate:
        requests, taken, size = wrk.result()
        # wrk takes any status under 400 as good. The size tells a 200 from a 304, or a cut body.
        if not 0.9 * body <= size / requests <= 1.1 * body + 1000:
            raise Failure(f"replies averaged {size // requests} bytes, for a body of {body}")
        return Rate(requests / taken, (server.cpu() - cpu) / requests)

    with server.measured():
        cpu = server.cpu()
        with Wrk.running(port, request, secs, connections) as wrk:
            yield end
