"""Evaluation, for a different user on every request, against flagd and against bare h11."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import msgspec

from benchmarks import Failure, fanout
from benchmarks.backend import Backend
from benchmarks.flags import USER, Flags
from benchmarks.load.caller import call_rate
from benchmarks.load.http import Request, Wrk, fetch, rate
from benchmarks.process import PATIENCE_SECS
from benchmarks.report import LINEAR, Table
from benchmarks.rows.polling import rates_in_turns
from benchmarks.run import Run, if_installed

FLAGS = 350
FEW = 4  # Connections for slow requests: those in flight at the end cost CPU and do not count.


def ofrep(key: str = "") -> Request:
    path = f"/ofrep/v1/evaluate/flags/{key}".rstrip("/")
    return Request(path, "POST", {"Content-Type": "application/json"}, f'{{"context":{USER}}}')


def rollout(flags: Flags) -> str:
    """A boolean flag that tests an attribute and then hashes the user."""
    for key in flags.keys:
        flag = flags[key]
        rule = flag.get("targeting", {}).get("if", [])
        if "on" in flag["variants"] and len(rule) == 3 and isinstance(rule[2], dict):
            return key
    raise Failure("no generated flag is a rollout")


def _values(port: int) -> list[dict[str, object]]:
    """What a few users get for every flag."""
    replies = (msgspec.json.decode(fetch(port, ofrep().numbered(user)).body) for user in range(5))
    return [{flag["key"]: flag.get("value") for flag in reply["flags"]} for reply in replies]


def bulk(run: Run, table: Table) -> None:
    """OFREP, every flag at once"""
    with ExitStack() as stack:
        loads, values = {}, {}
        for count in (FLAGS, 5000, 20_000):
            backend = stack.enter_context(Backend(Flags(count)))
            relay = stack.enter_context(run.servers.relay(backend))
            values[count] = _values(relay.port)
            if len(values[count][0]) != count:
                raise Failure(f"the relay evaluated {len(values[count][0])} flags of {count}")
            loads[f"relay, {count:,} flags"] = partial(rate, relay, ofrep(), 1, connections=FEW)
        with if_installed(table):
            backend = stack.enter_context(Backend(Flags(FLAGS)))
            flagd = stack.enter_context(run.servers.flagd(backend))
            if _values(flagd.ofrep_port) != values[FLAGS]:
                raise Failure("the relay and flagd give a user different values")
            loads["flagd, 350 flags"] = partial(
                rate, flagd, ofrep(), 1, connections=FEW, port=flagd.ofrep_port
            )
        few, many, most, *theirs = rates_in_turns(run, loads, table)
    growth = many.cpu / 5000 / (few.cpu / FLAGS)
    table.at_most("CPU for each flag, at 5,000 against 350", growth, LINEAR)
    table.at_most("And at 20,000 against 5,000", most.cpu / 20_000 / (many.cpu / 5000), LINEAR)
    if theirs:
        table.at_least("Rate, against flagd", few.per_second / theirs[0].per_second, 3)


def single(run: Run, table: Table) -> None:
    """One flag, a percentage rollout, by OFREP and in RPC mode"""
    key = rollout(Flags(FLAGS))
    request = ofrep(key)
    traced = replace(request, headers={**request.headers, "X-Request-Id": "%d"})
    with ExitStack() as stack:
        relay = stack.enter_context(run.servers.relay(stack.enter_context(Backend(Flags(FLAGS)))))
        reply = fetch(relay.port, request.numbered(0)).body
        h11 = stack.enter_context(run.servers.h11_constant(reply))
        loads = {
            "relay, OFREP": partial(rate, relay, request, 1),
            "relay, OFREP, no head repeats": partial(rate, relay, traced, 1),
            "relay, RPC": partial(call_rate, relay, relay.port, key, 1),
            "h11 on trio, a constant reply": partial(rate, h11, request, 1),
        }
        with if_installed(table):
            backend = stack.enter_context(Backend(Flags(FLAGS)))
            flagd = stack.enter_context(run.servers.flagd(backend))
            loads["flagd, OFREP"] = partial(rate, flagd, request, 1, port=flagd.ofrep_port)
            loads["flagd, RPC"] = partial(call_rate, flagd, flagd.rpc_port, key, 1)
        rates = [each.per_second for each in rates_in_turns(run, loads, table)]
    ours, unrepeated, our_calls, constant, *theirs = rates
    table.at_least("OFREP, against h11's rate", ours / constant, 0.6)
    table.at_least("The same when no head repeats", unrepeated / constant, 0.6)
    if theirs:
        table.compare("OFREP, against flagd's rate", ours / theirs[0])
        table.compare("OFREP when no head repeats, against flagd's", unrepeated / theirs[0])
        table.compare("RPC, against flagd's rate", our_calls / theirs[1])


def busy(run: Run, table: Table) -> None:
    """One flag of 350 changes, for 1,000 delta subscribers, while evaluations fill the core"""
    flags = Flags(FLAGS)
    rounds = run.rounds(21)
    with fanout.relay(run, flags) as relay:
        server = relay.crowd.server
        fanout.subscribe(run, relay, deltas=True)
        idle = relay.median(rounds)
        table.figures["idle"] = {"ms": idle.secs * 1000}
        for kind, request in (("bulk", ofrep()), ("single", ofrep(rollout(flags)))):
            with Wrk.running(server.port, request, PATIENCE_SECS) as wrk:
                loaded = relay.median(rounds)
                requests, secs, _ = wrk.stop()
            table.figures[f"under {kind} load"] = {
                "ms": loaded.secs * 1000,
                "requests/s": requests / secs,
            }
            table.at_most(f"Time under {kind} load, against idle", loaded.secs / idle.secs, 5)
