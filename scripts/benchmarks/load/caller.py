"""A provider in RPC mode: it calls `ResolveBoolean` again and again, each time for a new user."""

import itertools
import json
import time

from benchmarks import Failure
from benchmarks.flags import USER
from benchmarks.load.client import Endpoint
from benchmarks.load.crowd import Crowd
from benchmarks.load.grpc import GROWN, GrpcClient
from benchmarks.load.http import CONNECTIONS, Rate
from benchmarks.process import Process
from benchmarks.wire import field

_users = itertools.count(10**9)  # All of one length, so that one encoding fits them all.


class Caller(GrpcClient):
    def __init__(self, endpoint: Endpoint, key: str) -> None:
        context = json.loads(USER % 10**9)
        members = (field(1, field(1, k) + field(2, field(3, v))) for k, v in context.items())
        request = field(1, key) + field(2, b"".join(members))
        self._before, _, self._after = request.partition(b"%d" % 10**9)
        self.answers = 0
        super().__init__(endpoint, GROWN, "/flagd.evaluation.v1.Service/ResolveBoolean", request)

    def deliver(self, size: int, message: bytes) -> None:
        if b"TARGETING_MATCH" not in message:
            raise Failure(f"a flag with targeting resolved to {message!r}")
        self.waiting, self.message = False, message

    def ended(self) -> None:
        if not self.message:
            raise Failure("a call to ResolveBoolean ended with no answer")
        self.answers += 1
        self.message = b""
        # What is left of its deadline differs from call to call, as a literal field in HPACK.
        timeout = b"\0\x0cgrpc-timeout\x08%du" % (5_000_000 - self.answers % 1000)
        self.call(b"%b%d%b" % (self._before, next(_users), self._after), more_headers=timeout)


def call_rate(server: Process, port: int, key: str, secs: int) -> Rate:
    with Crowd[Caller](server) as crowd, server.measured():
        for _ in range(CONNECTIONS):
            crowd.add(Caller(Endpoint(port), key))
        cpu = server.cpu()
        crowd.idle_until(time.perf_counter() + secs)
        cpu = server.cpu() - cpu
        if not (answers := sum(caller.answers for caller in crowd.clients.values())):
            raise Failure(f"no call was answered in {secs} s")
    return Rate(answers / secs, cpu / answers)
