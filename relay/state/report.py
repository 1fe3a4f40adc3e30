"""What this node tells its parent of itself and the nodes below it."""

import msgspec

from relay import __version__
from relay.state.fleet import Report
from relay.state.node import NodeState


def report_for_parent(state: NodeState) -> bytes:
    """The same bytes for as long as there is nothing new to tell."""
    children = [
        msgspec.structs.replace(child.report, synced=child.synced) for child in state.fleet.children
    ]
    report = Report(
        id=state.id,
        name=state.name,
        role=state.role,
        version=__version__,
        state=state.phase,
        subscribers=state.subscribers,
        overrides=state.store.overrides.in_force,
        children=children,
    )
    return msgspec.json.encode(report)
