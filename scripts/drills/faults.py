"""The faults, and a schedule of them that depends on nothing but the seed."""

import random
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

import trio

from drills.processes import Link, Node
from drills.tree import Tree

EVERY_SECS = 0.33  # They last longer than this, so about five are under way at any time.
RESTART_SECS = 1.5


async def kill(node: Node, secs: float) -> None:
    node.kill()
    await trio.sleep(secs)
    await node.restart()


async def freeze(node: Node, secs: float) -> None:
    node.freeze()
    await trio.sleep(secs)
    node.thaw()


async def full_disk(node: Node, secs: float) -> None:
    node.limit_disk(int(secs * 1000))  # So that writes tear at many different places.
    await trio.sleep(secs)
    node.limit_disk()


async def reset(link: Link, secs: float) -> None:
    link.reset()


async def refusal(link: Link, secs: float) -> None:
    link.cut()
    await trio.sleep(secs)
    link.heal()


async def silent_partition(link: Link, secs: float) -> None:
    link.freeze()
    await trio.sleep(secs)
    link.heal()


async def slow_link(link: Link, secs: float) -> None:
    link.slow = True
    await trio.sleep(secs)
    link.slow = False


class Fault(NamedTuple):
    at: float
    inflict: Callable[[Any, float], Awaitable[None]]
    target: Node | Link
    secs: float

    @property
    def part(self) -> tuple[str, bool]:
        """Each has one fault at a time. A node's disk can be full while it is killed."""
        return self.target.name, self.inflict is full_disk

    def __str__(self) -> str:
        return f"{self.inflict.__name__} of {self.target.name} for {self.secs:.1f} s"


def schedule(tree: Tree, count: int, rng: random.Random) -> Iterator[Fault]:
    of_nodes, of_links = (kill, freeze, full_disk), (reset, refusal, silent_partition, slow_link)
    free_at: dict[object, float] = {}
    for place in range(count):
        while True:
            inflict = rng.choice(of_nodes + of_links)
            targets = list(tree.nodes.values()) if inflict in of_nodes else tree.links
            secs = rng.uniform(3, 7) if rng.random() < 0.2 else rng.uniform(0, 1.5)
            fault = Fault(place * EVERY_SECS, inflict, rng.choice(targets), secs)
            if free_at.get(fault.part, 0) <= fault.at:
                break
        free_at[fault.part] = fault.at + secs + RESTART_SECS * (inflict is kill)
        yield fault
