"""What it costs to be able to restart with the backend down: loading flags, and saving them."""

import itertools
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import msgspec

from benchmarks import Failure, fanout
from benchmarks.backend import Backend
from benchmarks.flags import Flags
from benchmarks.load.http import READY, Request, answers, fetch
from benchmarks.process import Process
from benchmarks.report import LINEAR, Table
from benchmarks.run import Run

COUNTS = 2000, 20_000, 100_000


def startup(run: Run, table: Table) -> None:
    """From the start of the process to ready"""
    starts = {'python -c "import trio"': _import_trio}
    kinds = {"a local snapshot": _snapshot, "a flag file": _flag_file}
    for (kind, on_disk), count in itertools.product(kinds.items(), COUNTS):
        folder = run.servers.folder()
        uri = on_disk(run, Flags(count), folder)
        starts[f"{count:,} flags in {kind}"] = partial(_start, run, uri, folder, count)
    turns = [[start() for start in starts.values()] for _ in range(run.rounds(9))]
    secs = dict(zip(starts, map(statistics.median, zip(*turns, strict=True)), strict=True))
    table.figures.update({label: {"ms": each * 1000} for label, each in secs.items()})
    trio_secs = next(iter(secs.values()))
    for kind in kinds:
        few, many, most = (secs[f"{count:,} flags in {kind}"] for count in COUNTS)
        table.at_most(f"2,000 in {kind}, against importing trio", few / trio_secs, 2.5)
        growth = (most - few) / (COUNTS[2] - COUNTS[0]) / ((many - few) / (COUNTS[1] - COUNTS[0]))
        table.at_most("Each further flag, to 100,000 against to 20,000", growth, LINEAR)


def _import_trio() -> float:
    with Process("python", [sys.executable, "-c", "import trio"]) as python:
        python.child.wait()
        return time.perf_counter() - python.started


def _snapshot(run: Run, flags: Flags, folder: Path) -> str:
    with Backend(flags) as backend, run.servers.relay(backend, folder=folder) as relay:
        relay.wait_until(lambda: any(folder.glob("state/local-*.fgs")), "it saved its flags")
    return f"grpc://{backend.address}"


def _flag_file(_: Run, flags: Flags, folder: Path) -> str:
    (folder / "flags.json").write_bytes(flags.document())
    return "flags.json"


def _start(run: Run, uri: str, folder: Path, count: int) -> float:
    with run.servers.launch_relay({"sources": [{"uri": uri}]}, folder) as relay:
        relay.wait_until(lambda: answers(relay.port, READY), "it was ready", every=0.002)
        secs = time.perf_counter() - relay.started
        detail = msgspec.json.decode(fetch(relay.port, Request("/health/detail")).body)
    if detail["flags"] != count:
        raise Failure(f"the relay was ready with {detail['flags']} flags of {count}")
    return secs


def saving(run: Run, table: Table) -> None:
    """Ten changes a second for 1,000 delta subscribers, with and without local snapshots"""
    for count in (2000, 100_000):
        means = {}
        for saved in (False, True):
            folder = run.servers.folder()
            with fanout.relay(run, Flags(count), folder=folder, local_snapshots=saved) as relay:
                server = relay.crowd.server
                fanout.subscribe(run, relay, deltas=True)
                cpu, since, started = server.cpu(), time.time(), time.perf_counter()
                times = [timing.secs for timing in relay.each(run.rounds(40), every=0.1)]
                busy = (server.cpu() - cpu) / (time.perf_counter() - started)
            if saved != any(file.stat().st_mtime > since for file in folder.glob("state/local-*")):
                raise Failure(f"the relay did not obey local_snapshots = {saved}")
            means[saved] = statistics.mean(
                times
            )  # A median would hide the few that a write delays.
            table.figures[f"{count:,} flags, {'saved' if saved else 'not saved'}"] = {
                "mean ms": means[saved] * 1000,
                "worst ms": max(times) * 1000,
                "% of a core": busy * 100,
            }
        table.at_most(
            f"Time added at {count:,} flags", 100 * (means[True] / means[False] - 1), 20, "%"
        )
