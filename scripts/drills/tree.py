"""The tree under test. Every link runs through a forwarder, which the drill can break.

    origin ─┬─ grpc ─ relay-a ─┬─ grpc ─ mid-1 ─┬─ grpc ─ edge-1
            │            ┊     │                └─ ws ─── edge-2
            │          peers   └─ http ─ edge-3
            │            ┊
            └─ ws ─── relay-b ─┬─ ws ─── mid-2 ─── http ─ edge-4 ─── grpc ─ edge-5
                               └─ grpc ─ edge-6

mid-1 falls back on relay-b, and edge-6 on relay-a.
"""

from pathlib import Path

import trio

from drills.processes import Link, Node

HEARTBEAT_SECS = 0.4  # Short, so that the blind spot is well within the length of a fault.

PARENTS = {
    "origin": [],
    "relay-a": [("grpc", "origin")],
    "relay-b": [("ws", "origin")],
    "mid-1": [("grpc", "relay-a"), ("ws", "relay-b")],
    "mid-2": [("ws", "relay-b")],
    "edge-1": [("grpc", "mid-1")],
    "edge-2": [("ws", "mid-1")],
    "edge-3": [("http", "relay-a")],
    "edge-4": [("http", "mid-2")],
    "edge-5": [("grpc", "edge-4")],
    "edge-6": [("grpc", "relay-b"), ("http", "relay-a")],
}
PEERS = {"relay-a": "relay-b", "relay-b": "relay-a"}
WRITERS = "origin", "relay-a", "relay-b", "mid-1"

SETTINGS = {
    "heartbeat_secs": HEARTBEAT_SECS,
    "retry": {"initial_secs": 0.05, "max_secs": 0.4},
}


def above(name: str) -> set[str]:
    """The nodes whose overrides reach it, itself included."""
    own = {name, PEERS.get(name, name)}
    return own.union(*(above(parent) for _, parent in PARENTS[name]))


def is_below_a_poll(name: str) -> bool:
    """There, overrides arrive as ordinary flags."""
    return any(scheme == "http" or is_below_a_poll(parent) for scheme, parent in PARENTS[name])


def blind_secs(name: str) -> float:
    """Each stream on the way up can be silent for a heartbeat and its timeout. A poll cannot."""
    ways_up = (
        blind_secs(parent) + (0 if scheme == "http" else 2 * HEARTBEAT_SECS)
        for scheme, parent in PARENTS[name]
    )
    return max(ways_up, default=0.0)


class Tree:
    def __init__(self, folder: Path, flag_file: Path, plant: str | None) -> None:
        self.nodes = {name: Node(folder, name, plant, **SETTINGS) for name in PARENTS}
        self.links: list[Link] = []
        for name, node in self.nodes.items():
            uris = [self._link(name, *parent) for parent in PARENTS[name]] or [str(flag_file)]
            source = {"uri": uris[0], "fallback_uris": uris[1:], "interval_secs": 0.2}
            node.table["sources"] = [source | {"timeout_secs": 1}]
            if peer := PEERS.get(name):
                node.table["overrides"] = {"peers": [self._link(name, "grpc", peer)]}

    async def start(self, nursery: trio.Nursery) -> None:
        for link in self.links:
            await link.start(nursery)
        async with trio.open_nursery() as starting:
            for node in self.nodes.values():
                starting.start_soon(node.restart)

    def kill(self) -> None:
        for node in self.nodes.values():
            node.kill()

    def _link(self, child: str, scheme: str, parent: str) -> str:
        self.links.append(link := Link(f"{child} to {parent}", self.nodes[parent]))
        return f"{scheme}://127.0.0.1:{link.port}" + "/v1/flags" * (scheme == "http")
