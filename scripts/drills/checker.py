"""Watching one node as its users do, by polling and by subscribing, and judging all it says.

- Every answer is a whole version that was published.
- No age is below the truth by more than the blind spot.
- No override is lost: not by the node that acknowledged it, nor by one that has shown it.
- A node that has served never stops being able to.
"""

from collections import Counter
from contextlib import suppress
from typing import NoReturn

import httpx
import trio

from drills import Violation, tree
from drills.history import NORMAL, Switch, Values, Versions, values_of
from drills.processes import Node
from tests.support.grpc_clients import Ended, Grpclib

POLL_SECS = 0.2
LAG_SECS = 1  # For an edit to be read and passed down, by a dozen processes on a few cores.
WAKING_SECS = 0.2  # A request can be served in the instant before a thawed node sees the time.


class Checker:
    def __init__(self, node: Node, versions: Versions, switches: list[Switch]) -> None:
        self.node, self._versions, self._switches = node, versions, switches
        self.counts = Counter[str]()
        self.worst_shortfall = 0.0
        """The most by which an age was below the truth."""
        self._polled: Values = {}
        self._streamed: Values = {}
        self._age = 0
        self._life = 0
        self._shown: dict[str, int] = {}
        """The last write of each switch that it has shown since it started."""

    def lag(self) -> str | None:
        """What stands between this node and having converged."""
        for how, values in ("poll", self._polled), ("subscriber", self._streamed):
            if values.get("version") != self._versions.latest:
                return f"its {how} has version {values.get('version')} of {self._versions.latest}"
            for switch in self._switches:
                reaches = switch.writer in tree.above(self.node.name)
                expected = switch.writes[-1].value if reaches else NORMAL
                if values[switch.key] != expected:
                    return f"its {how} has {switch.key} = {values[switch.key]}, not {expected}"
        return f"its age is {self._age}" if self._age > 2 else None

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._poll)
                nursery.start_soon(self._subscribe)
        except* Violation as found:
            raise Violation(f"{self.node.name}: {found.exceptions[0]}") from None

    async def _poll(self) -> NoReturn:
        node = self.node
        async with httpx.AsyncClient(verify=False, trust_env=False, timeout=30) as client:
            while True:
                await trio.sleep(POLL_SECS)
                asked_at, life = trio.current_time(), node.life
                if node.frozen or asked_at < node.woke_at + WAKING_SECS:
                    continue
                with suppress(httpx.TransportError):
                    self._judge(await client.get(f"{node.url}/v1/flags"), asked_at, life)

    def _judge(self, response: httpx.Response, asked_at: float, life: int) -> None:
        if response.status_code != 200:
            raise Violation(f"it answered {response.status_code}: {response.text}")
        values = values_of(response.json()["flags"])
        number = self._versions.identify(values)
        self._polled, self._age = values, int(response.headers["FluxGate-Config-Age"])
        self.counts["polls"] += 1

        truth = self._versions.true_age(number, asked_at)
        allowed = tree.blind_secs(self.node.name) + LAG_SECS
        self.counts["polls older than the blind spot"] += truth > allowed
        self.worst_shortfall = max(self.worst_shortfall, truth - self._age)
        if truth - self._age > allowed:
            raise Violation(f"it gave age {self._age} for version {number}, {truth:.1f} s old")

        if life != self._life or life != self.node.life or tree.is_below_a_poll(self.node.name):
            self._life, self._shown = life, {}
        for switch in self._switches:
            earliest = self._shown.get(switch.key, 0)
            if switch.writer == self.node.name:
                earliest = max(earliest, switch.acknowledged_by(asked_at))
            self._shown[switch.key] = switch.find(values[switch.key], earliest)

    async def _subscribe(self) -> NoReturn:
        while True:
            with suppress(Ended, OSError, trio.TooSlowError):
                async with Grpclib(self.node) as client, client.sync(deltas=True) as stream:
                    while True:
                        await stream.next()
                        self._streamed = values_of(stream.document["flags"])
                        self._versions.identify(self._streamed)
                        self.counts["stream messages"] += 1
            await trio.sleep(POLL_SECS)
