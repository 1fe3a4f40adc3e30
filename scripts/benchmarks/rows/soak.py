"""Subscribers of every kind come and go under steady changes, and nothing in the relay piles up."""

import random
import re
import statistics
import time
from collections.abc import Callable
from functools import partial

from benchmarks import Failure, fanout
from benchmarks.flags import Flags
from benchmarks.load.child import ReportingChild, WebSocketChild
from benchmarks.load.client import Client, Endpoint
from benchmarks.load.http import Request, fetch
from benchmarks.load.subscriber import Subscriber
from benchmarks.process import Process
from benchmarks.report import Table
from benchmarks.rows.evaluation import ofrep
from benchmarks.run import Run

SUBSCRIBERS = 5000
REPLACED = 100  # Each second, so that the whole crowd turns over in about a minute.
KINDS: tuple[Callable[..., Client], ...] = (
    partial(Subscriber, deltas=True),
    partial(Subscriber, deltas=False),
    ReportingChild,
    WebSocketChild,
)


def soak(run: Run, table: Table) -> None:
    """5,000 subscribers, 100 replaced and ten flags changed each second"""
    rng = random.Random(1)
    flags = Flags(500, sets=10)
    samples: list[dict[str, float]] = []
    with fanout.relay(run, flags) as relay:
        crowd, server = relay.crowd, relay.crowd.server

        def connect(_: int) -> Client:
            selector = f"flagSetId={rng.choice(flags.sets)}"
            client = rng.choice(KINDS)(Endpoint(server.port), selector=selector)
            client.witness = True  # Any of them may be the last of its kind.
            return client

        empty = _sample(server)
        relay.join(SUBSCRIBERS, connect)
        end = time.perf_counter() + 60 * run.soak_minutes
        while (started := time.perf_counter()) < end or len(samples) < 4:
            crowd.dismiss(rng.sample(list(crowd.clients.values()), REPLACED))
            crowd.join(REPLACED, connect)
            relay.once(flags.sets)
            fetch(server.port, Request(f"/v1/flags/flagSetId=unheard-of-{len(samples)}"))
            fetch(server.port, ofrep().numbered(len(samples)))
            crowd.idle_until(started + 1)
            samples.append(_sample(server))
        crowd.disperse()
        server.wait_until_idle()
        left = _sample(server)

    table.figures["before any subscriber"] = empty
    for number in range(4):
        part = samples[number * len(samples) // 4 : (number + 1) * len(samples) // 4]
        medians = {name: statistics.median_low(sample[name] for sample in part) for name in empty}
        table.figures[f"quarter {number + 1}"] = medians
    table.figures["after the last has left"] = left
    # The first quarter fills the caches. Tasks vary with the mix of subscribers.
    second, last = table.figures["quarter 2"], table.figures["quarter 4"]
    for name in empty:
        table.at_most(f"Last quarter against the second: {name}", last[name] / second[name], 1.05)
    for name in ("descriptors", "tasks"):
        # A few come and go with the sample's own request, and with a snapshot being written.
        table.at_most(f"Left behind: {name}", left[name] - empty[name], 5, "")
    table.notes.append(f"{len(samples):,} rounds in {run.soak_minutes:g} minutes.")


def _sample(server: Process) -> dict[str, float]:
    metrics = fetch(server.port, Request("/metrics")).body.decode()
    if not (tasks := re.search(r"^relay_tasks(?:\{.*\})? (\S+)", metrics, re.MULTILINE)):
        raise Failure("/metrics has no relay_tasks")
    return {
        "memory MB": server.memory_kb() / 1000,
        "descriptors": server.descriptors(),
        "tasks": round(float(tasks[1])),
    }
