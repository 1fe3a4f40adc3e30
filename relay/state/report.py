"""What this node says of itself and the nodes below it."""

from itertools import islice

import trio
from msgspec.structs import replace

from relay import __version__
from relay.state.node import NodeState
from relay.state.report_tree import MAX_KEYS, MAX_NAME, MAX_REPORT_BYTES, Report, fitted, later


def standing(state: NodeState) -> object:
    """A cheap value that is equal for as long as a report would differ only by having aged."""
    freshness = state.store.announced.value
    return _alone(state), freshness and freshness.stale_since, state.fleet.standing()


def own_report(state: NodeState, *, keys: bool = True) -> Report:
    """With `keys` false, it names no flags."""
    now, freshness, alone = trio.current_time(), state.store.freshness, _alone(state)
    aging = freshness is not None and freshness.stale_since is not None
    return replace(
        alone,
        age_secs=later(0, freshness.age(now)) if freshness and aging else None,
        overridden_here=alone.overridden_here if keys else (),
        children=tuple([child.as_of(now, keys=keys) for child in state.fleet]),
    )


def report_for_parent(state: NodeState) -> bytes:
    # One upstream has no business knowing the keys of another's flags.
    return fitted(own_report(state, keys=len(state.store.sources) == 1), MAX_REPORT_BYTES)


def _alone(state: NodeState) -> Report:
    freshness, overrides = state.store.freshness, state.store.overrides
    tables = (overrides.emergency, overrides.stored) if overrides.in_force else ()
    keys = (record.key[:MAX_NAME] for table in tables for record in table if overrides.live(record))
    return Report(
        id=state.id,
        name=state.name[:MAX_NAME],
        role=state.role,
        version=__version__,
        state=state.phase,
        source=freshness.origin if freshness else None,
        subscribers=state.subscribers,
        overrides=overrides.in_force,
        overridden_here=tuple(sorted(set(islice(keys, MAX_KEYS)))),
        draining=state.draining,
        heartbeat_secs=state.heartbeat_secs,
        several_upstreams=sum(not source.is_file for source in state.store.sources) > 1,
        synced=state.store.loaded.value,
    )
