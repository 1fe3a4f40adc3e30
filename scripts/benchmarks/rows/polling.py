"""`GET /v1/flags`: against nginx serving the same bytes, and with a key against without."""

import hashlib
import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from benchmarks.backend import Backend
from benchmarks.flags import Flags
from benchmarks.load.http import Rate, Request, fetch, rate
from benchmarks.process import Process
from benchmarks.report import Table
from benchmarks.run import Run, if_installed

PATH = "/v1/flags"
FLAGS = 490  # About 100 kB.


def request_for(server: Process, status: int, headers: dict[str, str]) -> Request:
    if status == 304:
        etag = fetch(server.port, Request(PATH, headers=headers)).headers["ETag"]
        headers = headers | {"If-None-Match": etag}
    return Request(PATH, headers=headers)


def rates_in_turns(run: Run, loads: Mapping[str, Callable[[], Rate]], table: Table) -> list[Rate]:
    """Each one's median over several seconds, so that the machine's drift falls on all alike."""
    turns = [[load() for load in loads.values()] for _ in range(2 * run.load_secs - 1)]
    rates = [Rate.median(each) for each in zip(*turns, strict=True)]
    table.figures.update(zip(loads, (each.figures() for each in rates), strict=True))
    return rates


def http(run: Run, table: Table) -> None:
    """Polling /v1/flags, 100 kB"""
    targets, loads = {200: 0.5, 304: 0.25}, {}

    def add(label: str, server: Process, status: int, headers: dict[str, str]) -> None:
        loads[label] = partial(rate, server, request_for(server, status, headers), 1, expect=status)

    with ExitStack() as stack:
        relay = stack.enter_context(run.servers.relay(stack.enter_context(Backend(Flags(FLAGS)))))
        for status in targets:
            add(f"relay, {status}", relay, status, {})
            add(f"relay, {status}, no request repeats", relay, status, {"X-Request-Id": "%d"})
        with if_installed(table):
            body = fetch(relay.port, Request(PATH)).body
            nginx = stack.enter_context(run.servers.nginx(PATH, body))
            for status in targets:
                add(f"nginx, {status}", nginx, status, {})
        rates = dict(zip(loads, rates_in_turns(run, loads, table), strict=True))
    for status, target in targets.items():
        if theirs := rates.get(f"nginx, {status}"):
            ours = rates[f"relay, {status}"]
            share = ours.per_second / theirs.per_second
            table.at_least(f"{status}s, against nginx's rate", share, target)
            table.compare(f"{status}s for the same CPU, against nginx", theirs.cpu / ours.cpu)


def keys(run: Run, table: Table) -> None:
    """Polling /v1/flags with a key, among 100 clients"""
    secrets = [f"bench-key-{number:040}" for number in range(100)]
    clients = [
        {
            "id": f"app-{number}",
            "role": "sdk",
            "key_sha256": hashlib.sha256(key.encode()).hexdigest(),
        }
        for number, key in enumerate(secrets)
    ]
    bearer = {"Authorization": f"Bearer {secrets[-1]}"}
    flags = Flags(FLAGS)
    with (
        Backend(flags) as backend,
        run.servers.relay(backend) as open_relay,
        run.servers.relay(backend, clients=clients) as closed_relay,
    ):
        fetch(closed_relay.port, Request(PATH), expect=401)
        for status in (200, 304):
            # In turns, since the difference is smaller than the machine's drift.
            pairs = [
                [
                    rate(relay, request_for(relay, status, headers), 1, expect=status)
                    for relay, headers in ((open_relay, {}), (closed_relay, bearer))
                ]
                for _ in range(3 * run.load_secs)
            ]
            without, with_key = map(Rate.median, zip(*pairs, strict=True))
            table.figures[f"{status}, no key needed"] = without.figures()
            table.figures[f"{status}, with a key"] = with_key.figures()
            cost = 100 * (1 - statistics.median(b.per_second / a.per_second for a, b in pairs))
            table.at_most(f"Rate of {status}s lost to the key", cost, 10, "%")
