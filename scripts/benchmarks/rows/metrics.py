"""What metrics cost, on the work that counts the most events for the least time."""

import contextlib
import itertools
import statistics
import time
from functools import partial

from benchmarks import fanout
from benchmarks.flags import Flags
from benchmarks.load.http import Request, fetch, rates_together
from benchmarks.report import Table
from benchmarks.rows.evaluation import ofrep, rollout
from benchmarks.rows.polling import FLAGS, request_for
from benchmarks.run import Run

SCRAPE_SECS = 15  # Prometheus's example settings; its default is a minute.


def cost(run: Run, table: Table) -> None:
    """CPU with metrics on, and with OTEL_SDK_DISABLED=true"""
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
        servers = off.crowd.server, on.crowd.server
        order = itertools.cycle([(off, on), (on, off)])

        # The difference is smaller than the machine's drift, so the two take turns at a change,
        # and serve requests at the same time.
        def change() -> list[float]:
            cpu = {id(relay): relay.once().cpu for relay in next(order)}
            return [cpu[id(off)], cpu[id(on)]]

        def serve(request: Request, status: int) -> list[float]:
            loads = [(server, request) for server in servers]
            return [each.cpu for each in rates_together(loads, 1, status)]

        poll, evaluation = request_for(servers[0], 304, {}), ofrep(rollout(Flags(FLAGS)))
        works = {
            "a 304": (partial(serve, poll, 304), 2 * run.load_secs - 1),
            "an evaluation": (partial(serve, evaluation, 200), 2 * run.load_secs - 1),
            "a change for 1,000 subscribers": (change, run.rounds(101)),
        }
        for name, (work, rounds) in works.items():
            turns = [(*work(), _scrape(on)) for _ in range(rounds)]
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
