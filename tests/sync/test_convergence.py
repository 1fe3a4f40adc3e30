"""After any edits and faults, every subscriber holds what a fresh snapshot holds.

The snapshot is in turn checked against a model that shares no code with relay.
"""

import json
import random

import pytest
import trio

from relay import watch
from relay.state import view
from relay.wire import chain
from tests.support.forwarder import Forwarder
from tests.support.grpc_clients import Grpcio
from tests.support.nodes import eventually, flag, write_flags

KEYS, SETS, RULES = "klmnop", [None, "a", "b", "c"], ["r", "s"]
STEPS = 40


class File:
    """A flag file under random edits. A flag's set of None is whatever the document names."""

    def __init__(self, path, rng):
        self.path, self.rng = path, rng
        self.flags, self.metadata = {}, {}
        self.evaluators = {"r": {"if": [{"$ref": "s"}, "on"]}, "s": {"var": "x"}}
        for _ in range(6):
            self.put()
        self.save()

    def put(self):
        rng = self.rng
        self.flags[rng.choice(SETS), rng.choice(KEYS)] = (
            rng.choice(["on", "off"]),
            rng.choice([None, *RULES]),
        )

    def delete(self):
        return self.flags.pop(self.rng.choice(list(self.flags))) if self.flags else None

    def move(self):
        if self.flags:
            old = self.rng.choice(list(self.flags))
            self.flags[self.rng.choice(SETS), old[1]] = self.flags.pop(old)

    def change_evaluator(self):
        self.evaluators["s"] = {"var": self.rng.choice("xyz")}

    def change_metadata(self):
        self.metadata = self.rng.choice([{}, {"v": 1}, {"v": "1"}, {"flagSetId": "b"}])

    def edit(self):
        edits = [
            self.put,
            self.put,
            self.delete,
            self.move,
            self.change_evaluator,
            self.change_metadata,
        ]
        for edit in self.rng.choices(edits, k=self.rng.randint(1, 3)):
            edit()
        self.save()

    def save(self):
        items = [
            flag(
                default,
                key=key,
                targeting=rule and {"$ref": rule},
                metadata=name and {"flagSetId": name},
            )
            for (name, key), (default, rule) in self.flags.items()
        ]
        write_flags(self.path, items, metadata=self.metadata, **{"$evaluators": self.evaluators})

    def meaning(self):
        rules = {"s": self.evaluators["s"], "r": {"if": [self.evaluators["s"], "on"]}}
        flags = {}
        for (name, key), (default, rule) in self.flags.items():
            metadata = self.metadata | ({"flagSetId": name} if name else {})
            given = flag(
                default, source=str(self.path), targeting=rules.get(rule), metadata=metadata
            )
            flags[metadata.get("flagSetId", ""), key] = {k: v for k, v in given.items() if v}
        return flags


def expected(files, selector):
    merged = {flag_id: each for file in files for flag_id, each in file.meaning().items()}
    return {
        "flags": {
            key: each
            for (name, key), each in sorted(merged.items())
            if selector in ("", f"flagSetId={name}", f"source={each['source']}")
        }
    }


@pytest.mark.parametrize("seed", range(12))
async def test_every_subscriber_converges(nodes, nursery, crowd, tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(watch, "POLL_SECS", 0.01)
    monkeypatch.setattr(watch, "STILL_SECS", 0.012)  # Still over a tick of the kernel's clock.
    monkeypatch.setattr(chain, "PART_BYTES", rng.choice([300, chain.PART_BYTES]))
    monkeypatch.setattr(view, "MIN_LOG", rng.choice([2, view.MIN_LOG]))

    files = [File(tmp_path / name, rng) for name in ("early.json", "late.json")]
    selectors = [
        "",
        "",
        *(f"flagSetId={name or ''}" for name in SETS),
        *(f"source={f.path}" for f in files),
    ]
    origin = await nodes.start(*(file.path for file in files))
    upper = await Forwarder(origin.port).start(nursery)
    relay = await nodes.start(upper)
    lower = await Forwarder(relay.port).start(nursery)
    edge = await nodes.start(f"{rng.choice(['grpc', 'ws'])}://127.0.0.1:{lower.port}")
    tiers, subscribers = [origin, relay, edge], []

    async def read(stream, may_start, pause_secs):
        await may_start.wait()
        while True:
            await stream.next()
            await trio.sleep(pause_secs)

    async with trio.open_nursery() as readers:
        at_once, at_the_end = trio.Event(), trio.Event()
        at_once.set()
        for _ in range(STEPS):
            rng.choice(files).edit()
            if rng.random() < 0.3:
                link = rng.choice([upper, lower])
                rng.choice([link.reset, link.cut, link.freeze, link.heal, link.heal, link.heal])()
            if rng.random() < 0.6:
                node, selector = rng.choice(tiers), rng.choice(selectors)
                deltas, window = rng.random() < 0.7, rng.choice([64, 65_535])
                stream = await crowd.join(node, selector, deltas=deltas, window=window)
                subscribers.append((node, selector, stream))
                pace = rng.choice([(at_once, 0), (at_once, 0.1), (at_the_end, 0)])
                readers.start_soon(read, stream, *pace)
            await trio.sleep(rng.choice([0, 0.03, 0.06]))
        upper.heal()
        lower.heal()
        at_the_end.set()

        def converged():
            for _, selector, stream in subscribers:
                assert stream.messages and stream.document == expected(files, selector)

        async def fresh_snapshots_agree():
            for node in tiers:
                async with Grpcio(node) as client:
                    for selector in selectors:
                        assert json.loads(await client.fetch(selector)) == expected(files, selector)

        await edge.until_health(state="live")
        await eventually(fresh_snapshots_agree)
        await eventually(converged)
        readers.cancel_scope.cancel()

    assert any(message.is_delta for *_, stream in subscribers for message in stream.messages)
    for node in tiers:  # A resync would mend, and so hide, a wrong delta between nodes.
        assert not sum(n for (name, *_), n in node.state.meters.values.items() if name == "resyncs")
