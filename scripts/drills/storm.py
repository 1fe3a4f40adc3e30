"""The fault drill: rounds of overlapping faults under steady edits and overrides, then healing."""

import itertools
import random
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import NoReturn

import httpx
import trio

from drills import Violation
from drills.checker import Checker
from drills.faults import Fault, schedule
from drills.history import NORMAL, Switch, Versions, Write
from drills.tree import WRITERS, Tree
from tests.support.nodes import eventually

ROUND = 100
FLAGS = 30
EDIT_SECS = 0.2
OVERRIDE_SECS = 2  # Long enough for a write that a restart lost to be missed before the next.
HEALING_SECS = 20


async def run(folder: Path, faults: int, seed: int, plant: str | None) -> None:
    storm = Storm(folder, seed, plant)
    try:
        async with trio.open_nursery() as nursery:
            await storm.start(nursery)
            for done in range(0, faults, ROUND):
                await storm.round(min(ROUND, faults - done))
            nursery.cancel_scope.cancel()
    finally:
        storm.tree.kill()
    storm.report()


class Storm:
    def __init__(self, folder: Path, seed: int, plant: str | None) -> None:
        self._seed, self._schedule_rng = seed, random.Random(seed)
        self._switches = [Switch(f"switch-{name}", name) for name in WRITERS]
        keys = [switch.key for switch in self._switches]
        self._versions = Versions(folder / "flags.json", FLAGS, keys, random.Random(seed))
        self.tree = Tree(folder, self._versions.path, plant)
        self._checkers = [
            Checker(node, self._versions, self._switches) for node in self.tree.nodes.values()
        ]
        self._diary = folder / "faults.log"
        self._busy = defaultdict[object, trio.Lock](trio.Lock)
        self._inflicted = Counter[str]()
        self._started = trio.current_time()

    async def start(self, nursery: trio.Nursery) -> None:
        await self.tree.start(nursery)
        for node in self.tree.nodes.values():
            await eventually(lambda node=node: any(node.state_dir.glob("local-*.fgs")))
        for checker in self._checkers:
            nursery.start_soon(checker.run)
        await self._converge()

    async def round(self, count: int) -> None:
        async with trio.open_nursery() as traffic:
            traffic.start_soon(self._edit)
            for switch in self._switches:
                traffic.start_soon(self._flip, switch)
            started = trio.current_time()
            async with trio.open_nursery() as faults:
                for fault in schedule(self.tree, count, self._schedule_rng):
                    await trio.sleep_until(started + fault.at)
                    faults.start_soon(self._inflict, fault)
            traffic.cancel_scope.cancel()
        for switch in self._switches:  # So that there is one right answer.
            if switch.writes[-1].acknowledged_at > trio.current_time():
                await self._write(switch, switch.writes[-1].value)
        secs = await self._converge()
        print(f"{self._inflicted.total()} faults: all had converged {secs:.1f} s after healing")

    def report(self) -> None:
        counts = sum((checker.counts for checker in self._checkers), Counter[str]())
        counts["versions"] = self._versions.latest
        counts["override writes"] = sum(len(switch.writes) - 1 for switch in self._switches)
        shortfall = max(checker.worst_shortfall for checker in self._checkers)
        print(f"Passed, with seed {self._seed}, in {trio.current_time() - self._started:.0f} s.")
        for table in self._inflicted, counts:
            print(", ".join(f"{name}: {count}" for name, count in table.most_common()))
        print(f"Within the blind spot, an age was at most {shortfall:.1f} s below the truth.")

    async def _inflict(self, fault: Fault) -> None:
        async with self._busy[fault.part]:  # A restart may take longer than the schedule allows.
            with self._diary.open("a") as diary:
                print(f"{time.monotonic():.2f} {fault}", file=diary)
            self._inflicted[fault.inflict.__name__] += 1
            await fault.inflict(fault.target, fault.secs)

    async def _edit(self) -> NoReturn:
        """A frozen origin is a frozen backend, which publishes nothing."""
        while True:
            await trio.sleep(EDIT_SECS)
            if self.tree.nodes["origin"].frozen:
                self._versions.hold_back()
            else:
                self._versions.publish()

    async def _flip(self, switch: Switch) -> None:
        for turn in itertools.count(1):
            await self._write(switch, f"write-{len(switch.writes)}" if turn % 4 else NORMAL)
            await trio.sleep(OVERRIDE_SECS)

    async def _write(self, switch: Switch, value: str) -> None:
        """It outwaits any freeze, so that a late write cannot overtake the next."""
        node, path = self.tree.nodes[switch.writer], f"/flags/v1/data/{switch.key}"
        key = (node.state_dir / "operator.key").read_text().strip()
        body = {"id": switch.key, "rules": [{"value": value}]}
        switch.writes.append(write := Write(value))
        try:
            if value == NORMAL:
                response = await node.request("DELETE", path, key=key)
            else:
                response = await node.request("PUT", path, key=key, json=body)
        except httpx.TransportError as error:
            write.sent = not isinstance(error, httpx.ConnectError)
        else:
            if response.status_code == 200:
                write.acknowledged_at = trio.current_time()

    async def _converge(self) -> float:
        started = trio.current_time()
        while True:
            for node in self.tree.nodes.values():
                node.check_health()
            lags = [f"{each.node.name}: {lag}" for each in self._checkers if (lag := each.lag())]
            if not lags:
                return trio.current_time() - started
            if trio.current_time() - started > HEALING_SECS:
                raise Violation(f"no convergence in {HEALING_SECS} s; " + "; ".join(lags))
            await trio.sleep(0.2)
