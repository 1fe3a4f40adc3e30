"""SIGKILL during updates: cut off from its parent, the node has to restart on a whole version."""

import random
from pathlib import Path
from typing import NoReturn

import trio

from drills import Violation
from drills.history import Versions, values_of
from drills.processes import Link, Node
from drills.tree import SETTINGS
from relay.storage.fgs import FLAGS_PER_LINE
from tests.support.nodes import eventually

FLAGS = FLAGS_PER_LINE * 3 // 2  # Enough for both of a snapshot's files to take changes.
EDIT_SECS = 0.1


async def run(folder: Path, rounds: int, seed: int, plant: str | None) -> None:
    rng = random.Random(seed)
    versions = Versions(folder / "flags.json", FLAGS, [], random.Random(seed))
    origin = Node(folder, "origin", plant, sources=[{"uri": str(versions.path)}])
    link = Link("edge to origin", origin)
    edge = Node(folder, "edge", plant, sources=[{"uri": link.uri}], retry=SETTINGS["retry"])
    restored, mid_write = [], 0
    try:
        async with trio.open_nursery() as nursery:
            await link.start(nursery)
            await origin.restart()
            await edge.restart()
            await eventually(lambda: any(edge.state_dir.glob("local-*.fgs")))
            for _ in range(rounds):
                link.heal()
                async with trio.open_nursery() as editing:
                    editing.start_soon(_edit, versions, random.Random(rng.random()))
                    await _until_a_moment(edge, rng)
                    edge.kill()
                    editing.cancel_scope.cancel()
                mid_write += _is_writing(edge)
                link.cut()
                await edge.restart()
                restored.append(await _check(edge, versions, max(restored, default=0)))
            nursery.cancel_scope.cancel()
    finally:
        origin.kill()
        edge.kill()
    print(
        f"Passed, with seed {seed}: {rounds} kills, {mid_write} of them in the middle of a write. "
        f"It restarted on {len(set(restored))} different versions, of {versions.latest} published."
    )


async def _edit(versions: Versions, rng: random.Random) -> NoReturn:
    while True:
        versions.publish(edits=2 * FLAGS if rng.random() < 0.1 else 3)
        await trio.sleep(EDIT_SECS)


async def _until_a_moment(edge: Node, rng: random.Random) -> None:
    """Writes are brief, so half the time wait for one."""
    await trio.sleep(rng.uniform(0, 0.7))
    with trio.move_on_after(rng.choice([0, 1])):
        while not _is_writing(edge):  # noqa: ASYNC110 (another process sets no event)
            await trio.sleep(0.0005)


def _is_writing(edge: Node) -> bool:
    return any(edge.state_dir.glob(".local-*.draft"))


async def _check(edge: Node, versions: Versions, earliest: int) -> int:
    response = await edge.get("/v1/flags")
    edge.check_health()
    if response.headers.get("FluxGate-Config-Source") != "local":
        raise Violation(f"it did not start from its snapshot: {response.text:.200}")
    number = versions.identify(values_of(response.json()["flags"]))
    if number < earliest:
        raise Violation(f"it went back from version {earliest} to {number}")
    return number
