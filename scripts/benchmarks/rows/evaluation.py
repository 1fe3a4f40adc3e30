"""Evaluation, for a different user on every request, against flagd and against bare h11."""

import msgspec

from benchmarks import Failure, fanout
from benchmarks.backend import Backend
from benchmarks.flags import USER, Flags
from benchmarks.load.caller import call_rate
from benchmarks.load.http import Request, Wrk, fetch, rate
from benchmarks.process import PATIENCE_SECS
from benchmarks.report import LINEAR, Table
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
    rates, values = {}, {}
    for count in (FLAGS, 5000):
        with Backend(Flags(count)) as backend, run.servers.relay(backend) as relay:
            values[count] = _values(relay.port)
            if len(values[count][0]) != count:
                raise Failure(f"the relay evaluated {len(values[count][0])} flags of {count}")
            rates[count] = rate(relay, ofrep(), run.load_secs, connections=FEW)
        table.figures[f"relay, {count:,} flags"] = rates[count].figures()
    growth = rates[5000].cpu / 5000 / (rates[FLAGS].cpu / FLAGS)
    table.at_most("CPU for each flag, at 5,000 against 350", growth, LINEAR)
    with if_installed(table), Backend(Flags(FLAGS)) as backend, run.servers.flagd(backend) as flagd:
        if _values(flagd.ofrep_port) != values[FLAGS]:
            raise Failure("the relay and flagd give a user different values")
        theirs = rate(flagd, ofrep(), run.load_secs, connections=FEW, port=flagd.ofrep_port)
        table.figures["flagd, 350 flags"] = theirs.figures()
        table.at_least("Rate, against flagd", rates[FLAGS].per_second / theirs.per_second, 3)


def single(run: Run, table: Table) -> None:
    """One flag, a percentage rollout, by OFREP and in RPC mode"""
    flags = Flags(FLAGS)
    key = rollout(flags)
    with Backend(flags) as backend, run.servers.relay(backend) as relay:
        reply = fetch(relay.port, ofrep(key).numbered(0)).body
        ours = rate(relay, ofrep(key), run.load_secs)
        our_calls = call_rate(relay, relay.port, key, run.load_secs)
    table.figures["relay, OFREP"] = ours.figures()
    table.figures["relay, RPC"] = our_calls.figures()
    with run.servers.h11_constant(reply) as h11:
        constant = rate(h11, ofrep(key), run.load_secs)
    table.figures["h11 on trio, a constant reply"] = constant.figures()
    table.at_least("OFREP, against h11's rate", ours.per_second / constant.per_second, 0.6)
    with if_installed(table), Backend(flags) as backend, run.servers.flagd(backend) as flagd:
        theirs = rate(flagd, ofrep(key), run.load_secs, port=flagd.ofrep_port)
        their_calls = call_rate(flagd, flagd.rpc_port, key, run.load_secs)
        table.figures["flagd, OFREP"] = theirs.figures()
        table.figures["flagd, RPC"] = their_calls.figures()
        table.compare("OFREP, against flagd's rate", ours.per_second / theirs.per_second)
        table.compare("RPC, against flagd's rate", our_calls.per_second / their_calls.per_second)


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
