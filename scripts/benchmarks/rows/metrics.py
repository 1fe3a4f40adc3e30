"""What metrics cost, on the work that counts the most events for the least time."""

import contextlib
import statistics
import time
from collections.abc import Callable

from benchmarks import fanout
from benchmarks.flags import Flags
from benchmarks.load.http import Request, fetch, rate
from benchmarks.report import Table
from benchmarks.rows.evaluation import ofrep, rollout
from benchmarks.rows.polling import FLAGS, request_for
from benchmarks.run import Run

SCRAPE_SECS = 15  # Prometheus's example settings; its default is a minute.


def cost(run: Run, table: Table) -> None:
    """CPU with metrics on, and with OTEL_SDK_DISABLED=true"""

    def change(relay: fanout.Fanout) -> float:
        return relay.once().cpu

    def poll(relay: fanout.Fanout) -> float:
        server = relay.crowd.server
        return rate(server, request_for(server, 304, {}), 1, expect=304).cpu

    def evaluate(relay: fanout.Fanout) -> float:
        return rate(relay.crowd.server, ofrep(rollout(relay.flags)), 1).cpu

    works: dict[str, tuple[Callable[[fanout.Fanout], float], int]] = {
        "a change for 1,000 subscribers": (change, run.rounds(61)),
        "a 304": (poll, run.load_secs),
        "an evaluation": (evaluate, run.load_secs),
    }
    with contextlib.ExitStack() as stack:
        off, on = (
            stack.enter_context(
                fanout.relay(run, Flags(FLAGS), env={"OTEL_SDK_DISABLED": disabled})
            )
            for disabled in ("true", "false")
        )
        for relay in (off, on):
            fanout.subscribe(run, relay, deltas=True)
        _scrape(on)
        for name, (work, rounds) in works.items():
            # In turns, since the difference is smaller than the machine's drift, and each goes
            # first as often as the other.
            turns = []
            for number in range(rounds):
                cpu = {id(relay): work(relay) for relay in ((on, off) if number % 2 else (off, on))}
                turns.append((cpu[id(off)], cpu[id(on)], _scrape(on)))
            without, counted, scrape = map(statistics.median, zip(*turns, strict=True))
            table.figures[name] = {
                "off, CPU µs": without * 1e6,
                "on, CPU µs": counted * 1e6,
                "the next scrape, CPU ms": scrape * 1000,
            }
            ratio = statistics.median(on / off for off, on, _ in turns)
            share = ratio - 1 + scrape / SCRAPE_SECS
            table.at_most(f"Added to {name}, with a scrape every 15 s", 100 * share, 5, "%")


def _scrape(relay: fanout.Fanout) -> float:
    server = relay.crowd.server
    cpu = server.cpu()
    fetch(server.port, Request("/metrics"))
    time.sleep(0.01)
    return server.cpu() - cpu
