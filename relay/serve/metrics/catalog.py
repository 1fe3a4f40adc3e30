"""Every metric: what it is called, what it means, and how it is read from a node's state."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, get_args

import trio

from relay import __version__
from relay.state.freshness import ORIGINS, Phase
from relay.state.meters import Meters, Values
from relay.state.node import NodeState

SYNC_PROTOCOLS = ("flagd.sync.v1", "relay.v1")

_FLAGD_STREAM_BUCKETS = (30, 60, 120, 300, 480, 600, 1200, 1800, 3600, 10800)
_FANOUT_BUCKETS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metric(NamedTuple):
    kind: Literal["counter", "gauge", "level", "histogram"]
    """A level is a gauge that may be added up over nodes: OpenTelemetry's up-down counter."""
    description: str
    unit: str = ""
    starts: Sequence[Mapping[str, str]] = ({},)
    """A counter's series that start at 0. Prometheus sees no increase in one that starts at 1."""
    buckets: Sequence[float] = ()
    public_name: str = ""
    """By default, `relay.` and its name here."""


def _each(label: str, *values: str) -> list[dict[str, str]]:
    return [{label: value} for value in values]


METRICS = {
    "info": Metric("gauge", "Always 1. Its labels give the node's version and role."),
    "ready": Metric("gauge", "1 while the node is ready."),
    "state": Metric("gauge", "1 for the state that the node is in, 0 for the others."),
    "config_source": Metric("gauge", "1 for where the oldest flags came from, 0 for the others."),
    "config_age": Metric("gauge", "The age of the oldest flags. Absent until there are any.", "s"),
    "flags": Metric("gauge", "Flags from the sources."),
    "overrides": Metric("gauge", "Overrides in force, inherited ones included."),
    "problems": Metric("gauge", "Problems that /health/detail shows."),
    "subscribers": Metric("level", "Open streams."),
    "connections": Metric("level", "Open connections to the port."),
    "children": Metric("level", "Nodes that follow this one."),
    "lagging_children": Metric("level", "Children yet to apply the newest flags and overrides."),
    "tasks": Metric("level", "Living trio tasks."),
    "event_loop_lag": Metric("gauge", "The longest delay of a timer in the last minute.", "s"),
    "certificate_expiry_timestamp": Metric("gauge", "When the port's certificate expires.", "s"),
    "refused_updates": Metric(
        "counter",
        "Documents and flags that were refused.",
        starts=_each("kind", "document", "flag"),
    ),
    "reconnects": Metric("counter", "Attempts to reach an upstream again."),
    "resyncs": Metric(
        "counter",
        "Streams given up for a fresh snapshot.",
        starts=_each("cause", "gap", "digest", "unreadable", "unknown_op", "fetch"),
    ),
    "dropped_subscribers": Metric("counter", "Subscribers dropped for falling behind."),
    "oversized_snapshots": Metric("counter", "Snapshots over the 4 MiB that providers accept."),
    "snapshot_writes": Metric(
        "counter", "Writes of a local snapshot.", starts=_each("outcome", "ok", "failed")
    ),
    "dropped_evaluation_counts": Metric("counter", "Evaluations missing from the usage counts."),
    "fanout_duration": Metric(
        "histogram", "Time to offer a change to every subscriber.", "s", buckets=_FANOUT_BUCKETS
    ),
    "sync_streams": Metric(
        "level", "Open sync streams.", public_name="feature_flag.flagd.sync.active_streams"
    ),
    "stream_duration": Metric(
        "histogram",
        "How long streams lasted, and why they ended.",
        "s",
        buckets=_FLAGD_STREAM_BUCKETS,
        public_name="feature_flag.flagd.sync.stream.duration",
    ),
}


def read(state: NodeState) -> Values:
    """The value of every counter and gauge just now, in a copy that a thread may keep."""
    now, store = Meters(), state.store
    for name, metric in METRICS.items():
        for labels in metric.starts if metric.kind == "counter" else ():
            now.set(name, 0, **labels)
    now.values |= state.meters.values

    now.set("info", 1, version=__version__, role=state.role)
    now.set("ready", int(state.ready))
    for phase in get_args(Phase.__value__):
        now.set("state", int(phase == state.phase), state=phase)
    freshness = store.freshness
    for origin in ORIGINS:
        now.set("config_source", int(bool(freshness and freshness.origin == origin)), source=origin)
    if freshness:
        now.set("config_age", round(freshness.age(trio.current_time()), 3))
    now.set("flags", len(store.flags))
    now.set("overrides", store.overrides.in_force)
    now.set("problems", len(state.problems.by_subject))
    for protocol in sorted({*SYNC_PROTOCOLS, *state.streams}):
        now.set("subscribers", state.streams[protocol], protocol=protocol)
    now.set("sync_streams", sum(state.streams[protocol] for protocol in SYNC_PROTOCOLS))
    now.set("children", len(state.fleet.children))
    now.set("lagging_children", sum(not child.synced for child in state.fleet.children))
    now.set("tasks", trio.lowlevel.current_statistics().tasks_living)
    now.set("dropped_evaluation_counts", state.usage.dropped)
    return now.values
