"""One change to many subscribers, timed the same way whichever server sends it."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from benchmarks import Missing
from benchmarks.backend import Backend, Style
from benchmarks.baselines import control
from benchmarks.flags import Change, Flags
from benchmarks.load.client import Endpoint, Listener
from benchmarks.load.crowd import Crowd, Timing
from benchmarks.load.grpc import GROWN, SILENT, Manner
from benchmarks.load.subscriber import Subscriber
from benchmarks.process import Process
from benchmarks.run import Run
from benchmarks.wire import field

FLAGS = 2000
SUBSCRIBERS = 1000
TURNS = 7


@dataclass
class Fanout:
    """A server, its subscribers, and the way to make it send them a change."""

    flags: Flags
    crowd: Crowd[Listener]
    prepare: Callable[[Change], Callable[[], None]]

    def once(self, flag_sets: Iterable[str] = ()) -> Timing:
        return self.send(self.flags.change(flag_sets))

    def send(self, change: Change) -> Timing:
        timing = self.crowd.await_change(change.marker, self.prepare(change))
        self.crowd.check(self.flags, change)
        return timing

    def each(self, rounds: int, *, every: float = 0, flag_sets: Iterable[str] = ()) -> list[Timing]:
        """Time `rounds` changes, `every` so many seconds, after one to warm up."""
        self.once(flag_sets)
        timings = []
        with self.crowd.server.measured():
            started = time.perf_counter()
            for number in range(rounds):
                self.crowd.idle_until(started + number * every)
                timings.append(self.once(flag_sets))
        return timings

    def join(self, count: int, connect: Callable[[int], Listener]) -> Timing:
        timing = self.crowd.join(count, connect)
        self.crowd.check(self.flags)
        return timing

    def median(self, rounds: int, *, flag_sets: Iterable[str] = ()) -> Timing:
        return Timing.median(self.each(rounds, flag_sets=flag_sets))


def endpoint(run: Run, server: Process, tls: bool) -> Endpoint:
    return Endpoint(server.port, run.servers.certificates.for_grpc if tls else None)


@contextlib.contextmanager
def relay(
    run: Run, flags: Flags, *, style: Style = "deltas", tls: bool = False, **settings: Any
) -> Iterator[Fanout]:
    """A relay below a backend, with no subscribers yet."""
    with (
        Backend(flags, style) as backend,
        run.servers.relay(backend, tls=tls, **settings) as server,
        Crowd[Listener](server) as crowd,
    ):
        yield Fanout(flags, crowd, backend.prepare)


def subscribe(
    run: Run,
    fanout: Fanout,
    count: int = SUBSCRIBERS,
    *,
    deltas: bool,
    manner: Manner = GROWN,
    tls: bool = False,
) -> Timing:
    address = endpoint(run, fanout.crowd.server, tls)
    return fanout.join(count, lambda _: Subscriber(address, deltas=deltas, manner=manner))


def in_turns(run: Run, *stages: Fanout, rounds: int) -> list[Timing]:
    """Each one's median. They take turns, so that the machine's drift falls on all alike."""
    timings: list[list[Timing]] = [[] for _ in stages]
    for _ in range(run.rounds(TURNS)):
        for stage, its_timings in zip(stages, timings, strict=True):
            its_timings += stage.each(rounds)
            stage.crowd.server.wait_until_idle()
    return [Timing.median(each) for each in timings]


@dataclass(frozen=True)
class Contest:
    """Servers for one kind of subscriber, each with a thousand of them."""

    run: Run
    deltas: bool
    manner: Manner = GROWN
    tls: bool = False

    def time(self, *stages: Fanout) -> list[Timing]:
        return in_turns(self.run, *stages, rounds=6 if self.deltas else 2)

    @contextlib.contextmanager
    def relay(self, style: Style = "deltas") -> Iterator[Fanout]:
        with relay(self.run, Flags(FLAGS), style=style, tls=self.tls) as stage:
            self.subscribe(stage)
            yield stage

    def grpcio(self) -> AbstractContextManager[Fanout]:
        return self._baseline("grpcio_fanout")

    def send_loop(self) -> AbstractContextManager[Fanout]:
        return replace(self, manner=SILENT)._baseline("send_loop")

    def subscribe(self, stage: Fanout) -> Timing:
        return subscribe(self.run, stage, deltas=self.deltas, manner=self.manner, tls=self.tls)

    @contextlib.contextmanager
    def _baseline(self, module: str) -> Iterator[Fanout]:
        flags, revisions = Flags(FLAGS), itertools.count(2)
        first = flags.snapshot() + (field(5, 1) if self.deltas else b"")

        def prepare(change: Change) -> Callable[[], None]:
            if self.deltas:
                return control.hand_over(server, flags.delta(change) + field(5, next(revisions)))
            return control.hand_over(server, flags.snapshot())

        with (
            self.run.servers.fanout_baseline(module, first, tls=self.tls) as server,
            Crowd[Listener](server) as crowd,
        ):
            self.subscribe(stage := Fanout(flags, crowd, prepare))
            yield stage


@cache
def of_flagd(run: Run) -> tuple[Timing, Timing]:
    """Its subscribers' joining, and a change. They take so long that each is timed once a run."""
    with _flagd(run, Backend(Flags(FLAGS)), tls=False) as fanout:
        return subscribe(run, fanout, deltas=False), fanout.once()


@cache
def of_flagd_over_tls(run: Run) -> Timing:
    """A change. Joining takes as long and no row needs it, so that is done with ten flags."""
    backend = Backend(Flags(10))
    with _flagd(run, backend, tls=True) as fanout:
        subscribe(run, fanout, deltas=False, tls=True)
        fanout.flags = backend.flags = Flags(FLAGS)
        return fanout.once()


@contextlib.contextmanager
def _flagd(run: Run, backend: Backend, *, tls: bool) -> Iterator[Fanout]:
    with backend:
        if run.quick:
            raise Missing("flagd's fan-out is too slow for a quick run")
        with run.servers.flagd(backend, tls=tls) as server, Crowd[Listener](server) as crowd:
            yield Fanout(backend.flags, crowd, backend.prepare)
