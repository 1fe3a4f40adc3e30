"""A parent of 1,000 nodes that report what they have applied, and send heartbeats."""

import time

from benchmarks import fanout
from benchmarks.flags import Flags
from benchmarks.load.child import ReportingChild
from benchmarks.load.client import Endpoint
from benchmarks.load.crowd import Timing
from benchmarks.report import Table
from benchmarks.run import Run

HEARTBEAT_SECS = 30
CLOCKS_SECS = 0.05  # NTP does better.
REPORT_SECS = 1  # A child reports no more often, so changes are this far apart.


def reporting(run: Run, table: Table) -> None:
    """One flag of 2,000 changes, for 1,000 child nodes that report"""
    rounds = run.rounds(5)
    with fanout.relay(run, Flags(fanout.FLAGS)) as relay:
        crowd = relay.crowd
        fanout.subscribe(run, relay, deltas=True)
        plain = Timing.median(relay.each(rounds, every=REPORT_SECS))
        crowd.disperse()
        relay.join(fanout.SUBSCRIBERS, lambda _: ReportingChild(Endpoint(crowd.server.port)))
        ours = Timing.median(relay.each(rounds, every=REPORT_SECS))

        crowd.idle_until(time.perf_counter() + 2)  # The last change's snapshot gets written.
        children = [child for child in crowd.clients.values() if isinstance(child, ReportingChild)]
        # A child beats on the wall clock's second, and their clocks agree to within CLOCKS_SECS.
        each_second = round(len(children) / HEARTBEAT_SECS)
        with crowd.server.measured():
            cpu, started = crowd.server.cpu(), time.perf_counter()
            for number, child in enumerate(children[: 2 * run.load_secs * each_second], 1):
                child.heartbeat()
                second, place = divmod(number, each_second)
                crowd.idle_until(started + second + CLOCKS_SECS * place / each_second)
            busy = (crowd.server.cpu() - cpu) / (time.perf_counter() - started)
    table.figures["child nodes"] = ours.figures()
    table.figures["plain delta subscribers"] = plain.figures()
    table.at_most("Time, against plain subscribers", ours.secs / plain.secs, 1.5)
    table.at_most("Share of a core while idle, with heartbeats", 100 * busy, 3, "%")
