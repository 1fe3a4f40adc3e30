"""Many clients on one epoll, and the time that a change takes to reach the last of them."""

import select
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Self

import msgspec

from benchmarks import Failure
from benchmarks.flags import Change, Flags
from benchmarks.load.client import Client, Listener
from benchmarks.process import PATIENCE_SECS, Process

WITNESS_EVERY = 100
COMPARED_FLAGS = 100
JOINING_AT_ONCE = 1000  # Well inside the kernel's usual accept queue of 4,096.
QUIET_SECS = 0.01


@dataclass(frozen=True)
class Timing:
    secs: float  # To the last client.
    cpu: float  # The server's, until it has also dealt with the clients' replies.
    bytes: float  # Received by all the clients.

    @classmethod
    def median(cls, timings: Iterable[Timing]) -> Timing:
        columns = zip(*((t.secs, t.cpu, t.bytes) for t in timings), strict=True)
        return cls(*map(statistics.median, columns))

    def figures(self) -> dict[str, float]:
        return {"ms": self.secs * 1000, "CPU ms": self.cpu * 1000}


class Crowd[C: Client]:
    def __init__(self, server: Process) -> None:
        self.server = server
        self.clients: dict[int, C] = {}
        self._epoll = select.epoll()
        self._waiting = 0
        self._selectors: set[str] = set()  # That have a witness.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disperse()
        self._epoll.close()

    def add(self, client: C) -> None:
        client.witness |= (
            len(self.clients) % WITNESS_EVERY == 0 or client.selector not in self._selectors
        )
        self._selectors.add(client.selector)
        self.clients[client.socket.fileno()] = client
        self._epoll.register(client.socket, select.EPOLLIN)
        self._waiting += 1

    def dismiss(self, clients: Iterable[C]) -> None:
        for client in clients:
            del self.clients[client.socket.fileno()]
            self._waiting -= client.waiting
            client.socket.close()
        self._selectors = {client.selector for client in self.clients.values() if client.witness}

    def disperse(self) -> None:
        self.dismiss(list(self.clients.values()))

    def join(self, count: int, connect: Callable[[int], C]) -> Timing:
        """Connect `count` more, and wait until each has its first flags."""

        def connect_all() -> None:
            for number in range(count):
                self.add(connect(number))
                while self._waiting >= JOINING_AT_ONCE:
                    self._read_or_fail()

        return self._time(connect_all)

    def await_change(self, marker: bytes, send: Callable[[], None]) -> Timing:
        for client in self.clients.values():
            client.waiting, client.marker = True, marker
        self._waiting = len(self.clients)
        return self._time(send)

    def read(self, timeout: float) -> bool:
        """Serve the clients that have something to read. False if none had."""
        events = self._epoll.poll(timeout)
        clients = self.clients
        for descriptor, _ in events:
            client = clients[descriptor]
            was_waiting = client.waiting
            client.read()
            self._waiting -= was_waiting - client.waiting
        return bool(events)

    def idle_until(self, moment: float) -> None:
        while (left := moment - time.perf_counter()) > 0:
            self.read(left)

    def settle(self) -> None:
        """Wait until neither side has more to say."""
        while self.read(QUIET_SECS):
            pass

    def models[L: Listener](self: Crowd[L]) -> list[L]:
        """One witness of each kind of client, having checked that the rest were sent the same."""
        kinds = defaultdict[object, list[L]](list)
        for client in self.clients.values():
            kinds[type(client), client.deltas, client.selector].append(client)
        models = []
        for clients in kinds.values():
            model = next(client for client in clients if client.witness)
            essence = model.essence()
            for client in clients:
                if client.essence() != essence if client.message else client.size != model.size:
                    raise Failure("two subscribers of one kind were sent different messages")
            models.append(model)
        return models

    def check(self: Crowd[Listener], flags: Flags, change: Change | None = None) -> None:
        """Raise unless each client was last sent `change`, or with none given, all its flags."""
        for client in self.models():
            flag_set = client.selector.removeprefix("flagSetId=")
            due: Collection[str] = set(flags.members(flag_set)) if flag_set else flags.encoded
            changed = [key for key in change.keys if key in due] if change else []
            if changed and client.deltas:
                due = changed
            got = client.flags()
            if got.keys() != set(due):
                raise Failure(f"a message's {len(got)} flags are not the {len(due)} that were due")
            for key in islice(changed or due, COMPARED_FLAGS):
                # flagd puts its own name for the source in each flag.
                if msgspec.json.decode(got[key]) | {"source": ""} != flags[key] | {"source": ""}:
                    raise Failure(f"flag {key} arrived as {got[key]!r}")

    def _time(self, start: Callable[[], None]) -> Timing:
        received = self._received()
        cpu, started = self.server.cpu(), time.perf_counter()
        start()
        while self._waiting:
            self._read_or_fail()
        secs = time.perf_counter() - started
        self.settle()
        return Timing(secs, self.server.cpu() - cpu, self._received() - received)

    def _received(self) -> int:
        return sum(client.received for client in self.clients.values())

    def _read_or_fail(self) -> None:
        if not self.read(PATIENCE_SECS):
            raise Failure(f"{self._waiting} clients heard nothing for {PATIENCE_SECS} s")
