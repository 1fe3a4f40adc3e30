"""The kill switch: from the operator's PUT to the last subscriber."""

import contextlib
import http.client
import json
import os
import statistics
import time
from functools import partial
from pathlib import Path

from benchmarks import Failure, fanout
from benchmarks.flags import Flags
from benchmarks.load.client import Endpoint
from benchmarks.load.crowd import Timing
from benchmarks.load.http import Request, fetch
from benchmarks.load.subscriber import Subscriber
from benchmarks.report import Table
from benchmarks.run import Run


def put(folder: Path, key: str, value: object) -> Request:
    """An override of `key`, for the relay whose state is under `folder`."""
    operator_key = (folder / "state/operator.key").read_text().strip()
    body = json.dumps({"id": key, "rules": [{"value": value}]})
    return Request(
        f"/flags/v1/data/{key}", "PUT", {"Authorization": f"Bearer {operator_key}"}, body
    )


def override(run: Run, table: Table) -> None:
    """An override of one flag of 2,000, for 1,000 delta subscribers"""
    flags, folder, rounds = Flags(fanout.FLAGS), run.servers.folder(), run.rounds(41)
    edited, overridden, *_ = (key for key in flags.keys if "control" in flags[key]["variants"])
    others = [key for key in flags.keys if "on" in flags[key]["variants"]][:999]
    fsync = _fsync_secs(folder, rounds)
    table.figures["one fsync"] = {"ms": fsync * 1000}
    with fanout.relay(run, flags, folder=folder) as relay:
        crowd, address = relay.crowd, Endpoint(relay.crowd.server.port)
        for standing in ([], others):
            for key in standing:
                fetch(address.port, put(folder, key, False))
            crowd.join(fanout.SUBSCRIBERS, lambda _: Subscriber(address, deltas=True))
            with crowd.server.measured():
                pairs = [
                    (relay.send(flags.edit([edited])), _fire(relay, folder, overridden))
                    for _ in range(rounds)
                ]
            crowd.disperse()
            ordinary, ours = map(Timing.median, zip(*pairs, strict=True))
            label = f"{len(standing) + 1:,} in force"
            table.figures[f"an ordinary change, {label}"] = ordinary.figures()
            table.figures[f"an override, {label}"] = ours.figures()
            ratio = ours.secs / (ordinary.secs + fsync)
            table.at_most(f"Against a change and an fsync, {label}", ratio, 1.5)


def _fire(relay: fanout.Fanout, folder: Path, key: str) -> Timing:
    marker = relay.flags.marker()
    request = put(folder, key, marker)
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", relay.crowd.server.port)
    ) as api:
        api.connect()
        send = partial(api.request, request.method, request.path, request.body, request.headers)
        timing = relay.crowd.await_change(marker.encode(), send)
        if (status := api.getresponse().status) != 200:
            raise Failure(f"an override got {status}")
    for subscriber in relay.crowd.models():
        flag = json.loads(subscriber.flags()[key])
        if flag["variants"][flag["defaultVariant"]] != marker:
            raise Failure(f"an overridden flag arrived as {flag}")
    return timing


def _fsync_secs(folder: Path, rounds: int) -> float:
    times = []
    with (folder / "fsync").open("ab", buffering=0) as file:
        for _ in range(rounds):
            time.sleep(0.02)  # As between overrides: a disk that has just worked answers sooner.
            started = time.perf_counter()
            file.write(bytes(200))
            os.fsync(file)
            times.append(time.perf_counter() - started)
    return statistics.median(times)
