"""Sizes far from the tuned ones, and what deltas save. The flags have a seed of their own."""

import contextlib
import itertools
import time
from collections.abc import Callable
from functools import partial

from benchmarks import fanout
from benchmarks.backend import Backend, Style
from benchmarks.flags import Flags
from benchmarks.load.child import GrpcChild
from benchmarks.load.client import Endpoint, Listener
from benchmarks.load.crowd import Crowd, Timing
from benchmarks.load.http import Request, fetch
from benchmarks.load.subscriber import Subscriber
from benchmarks.process import Process
from benchmarks.report import Table
from benchmarks.rows.evaluation import ofrep
from benchmarks.rows.overrides import put
from benchmarks.run import Run, if_installed

SEED = 2
FLAG_COUNTS = (10, 2000, 100_000)
MOST_BYTES = 5e9  # In one fan-out: loopback carries that in a second or two.


def fanouts(run: Run, table: Table) -> None:
    """Joining and one change, by flags, selectors and subscribers"""
    for count, sets in itertools.product(FLAG_COUNTS, (0, 500)):
        if count < sets:
            continue
        flags = Flags(count, sets=sets, seed=SEED)
        view_bytes = len(flags.document()) / (sets or 1)
        with fanout.relay(run, flags) as relay:
            for subscribers, deltas in itertools.product((1, 1000, 10_000), (True, False)):
                too_large = view_bytes * subscribers > MOST_BYTES * (5 if deltas else 1)
                if subscribers < sets or too_large:
                    continue
                label = f"{count:,} flags, {sets or 1} selector{'s' * bool(sets)}, {subscribers:,}"
                table.figures[f"{label} {'delta' if deltas else 'stock'}"] = _cell(
                    relay, subscribers, deltas, 1 if run.quick else 3
                )
    table.notes.append(
        "With 500 selectors, one update changes a flag in each of 500 flag sets. Left out: stock "
        "subscribers where a change is over 5 GB, and delta ones where joining is over 25 GB."
    )


def _cell(relay: fanout.Fanout, subscribers: int, deltas: bool, rounds: int) -> dict[str, float]:
    server, sets = relay.crowd.server, relay.flags.sets
    selectors = itertools.cycle([f"flagSetId={name}" for name in sets] or [""])
    joining = relay.join(
        subscribers,
        lambda _: Subscriber(Endpoint(server.port), deltas=deltas, selector=next(selectors)),
    )
    change = relay.median(rounds, flag_sets=sets)
    memory = server.memory_kb()
    relay.crowd.disperse()
    server.wait_until_idle()
    return {"join ms": joining.secs * 1000, **change.figures(), "memory MB": memory / 1000}


def requests(run: Run, table: Table) -> None:
    """Milliseconds for one HTTP request on a new connection: just after a change, and then again"""
    figures: dict[str, dict[str, float]] = {}
    for count in FLAG_COUNTS:
        flags, folder = Flags(count, sets=5, seed=SEED), run.servers.folder()
        key = next(key for key in flags.keys if "on" in flags[key]["variants"])
        with fanout.relay(run, flags, folder=folder) as relay:
            fanout.subscribe(run, relay, 1, deltas=True)
            kinds = {
                "/v1/flags": Request("/v1/flags"),
                "/v1/flags, gzip": Request("/v1/flags", headers={"Accept-Encoding": "gzip"}),
                "/v1/flags, one set of 5": Request("/v1/flags/flagSetId=team-000"),
                "OFREP, one flag": ofrep(key).numbered(1),
                "OFREP, every flag": ofrep().numbered(1),
                "/health/detail": Request("/health/detail"),
                "/metrics": Request("/metrics"),
                "/v1/fleet": Request("/v1/fleet"),
                "an override": put(folder, key, False),
            }
            for kind, request in kinds.items():
                port = relay.crowd.server.port
                if request.method != "PUT":  # What is done once in a process's life is not timed.
                    fetch(port, request)
                relay.once(flags.sets[:1])
                for column in (f"{count:,} flags", f"again, {count:,}"):
                    started = time.perf_counter()
                    fetch(port, request)
                    figures.setdefault(kind, {})[column] = (time.perf_counter() - started) * 1000
    table.figures.update(figures)


def sending(run: Run, table: Table) -> None:
    """What a change and a reconnect cost the sender: 2,000 flags in 20 sets, 1,000 subscribers"""
    flags = Flags(fanout.FLAGS, sets=20, seed=SEED)
    count = fanout.SUBSCRIBERS
    with fanout.relay(run, flags) as relay:
        crowd, address = relay.crowd, Endpoint(relay.crowd.server.port)
        one_set = f"flagSetId={flags.sets[0]}"
        kinds: dict[str, Callable[[int], Listener]] = {
            "snapshots": lambda _: Subscriber(address, deltas=False),
            "one set's snapshots": lambda _: Subscriber(address, deltas=False, selector=one_set),
            "per-flag deltas": lambda _: Subscriber(address, deltas=True),
            "relay.v1": lambda _: GrpcChild(address),
        }
        for kind, connect in kinds.items():
            relay.join(count, connect)
            change = relay.median(run.rounds(9), flag_sets=flags.sets[:1])
            (model,) = crowd.models()
            if isinstance(model, GrpcChild):
                connect = partial(_resume, address, model.essence())
            crowd.disperse()
            crowd.server.wait_until_idle()
            reconnect = crowd.join(count, connect)
            crowd.disperse()
            table.figures[kind] = _costs(change, reconnect, count)
    table.notes.append("Bytes are for each subscriber, and CPU is for all of them.")


def _resume(address: Endpoint, digest: bytes, _: int) -> GrpcChild:
    return GrpcChild(address, digest=digest)


def receiving(run: Run, table: Table) -> None:
    """What a change and a reconnect cost the receiver: 2,000 flags in 20 sets"""
    styles: dict[Style, str] = {
        "snapshots": "snapshots",
        "sets": "per-set incrementalUpdates",
        "deltas": "per-flag deltas",
    }
    starts: dict[str, Callable[[Backend], contextlib.AbstractContextManager[Process]]] = {
        "relay": partial(run.servers.relay, local_snapshots=False),
        "flagd": run.servers.flagd,
    }
    for name, start in starts.items():
        with if_installed(table):
            for style, label in styles.items():
                if (name, style) != ("flagd", "deltas"):
                    flags = Flags(fanout.FLAGS, sets=20, seed=SEED)
                    with Backend(flags, style) as backend, start(backend) as server:
                        table.figures[f"{name}, {label}"] = _receive(run, backend, server)
    table.notes.append("The relay's local snapshots are off here, as flagd writes none.")


def _receive(run: Run, backend: Backend, server: Process) -> dict[str, float]:
    flags = backend.flags

    def cost(act: Callable[[], object]) -> Timing:
        server.wait_until_idle()
        cpu, sent, started = server.cpu(), backend.sent, time.perf_counter()
        act()
        secs = time.perf_counter() - started
        server.wait_until_idle()
        return Timing(secs, server.cpu() - cpu, backend.sent - sent)

    def reconnect() -> None:
        before = backend.subscriptions
        backend.hang_up()
        server.wait_until(lambda: backend.subscriptions > before, "it reconnected")

    changes = [cost(backend.prepare(flags.change())) for _ in range(run.rounds(9))]
    with Crowd[Listener](server) as crowd:  # To see that the changes were applied.
        last = flags.change()
        crowd.join(1, lambda _: Subscriber(Endpoint(server.port), deltas=False))
        crowd.await_change(last.marker, backend.prepare(last))
        crowd.check(flags, last)
    return _costs(Timing.median(changes), cost(reconnect), 1)


def _costs(change: Timing, reconnect: Timing, count: int) -> dict[str, float]:
    return {
        "change, bytes": round(change.bytes / count),
        "change, CPU ms": change.cpu * 1000,
        "reconnect, bytes": round(reconnect.bytes / count),
        "reconnect, CPU ms": reconnect.cpu * 1000,
    }
