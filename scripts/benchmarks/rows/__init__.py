"""The rows, by name. Each fills one table, whose title is its docstring."""

from collections.abc import Callable

from benchmarks.report import Table
from benchmarks.rows import (
    evaluation,
    fleet,
    interfaces,
    links,
    metrics,
    outages,
    overrides,
    polling,
    soak,
    sync,
    wide,
)
from benchmarks.run import Run

type Row = Callable[[Run, Table], None]

DEFAULT: dict[str, Row] = {
    "fanout-deltas": sync.deltas,
    "fanout-snapshots": sync.snapshots,
    "fanout-window": sync.window,
    "hop": sync.hop,
    "connect": sync.connect,
    "crowd": sync.crowd,
    "http": polling.http,
    "tls-deltas": links.tls_deltas,
    "tls-snapshots": links.tls_snapshots,
    "websocket": links.websocket,
    "keys": polling.keys,
    "startup": outages.startup,
    "saving": outages.saving,
    "evaluate-bulk": evaluation.bulk,
    "evaluate-single": evaluation.single,
    "evaluate-busy": evaluation.busy,
    "override": overrides.override,
    "metrics": metrics.cost,
    "fleet": fleet.reporting,
}

ON_REQUEST: dict[str, Row] = {
    "wide-fanout": wide.fanouts,
    "wide-requests": wide.requests,
    "wide-sources": interfaces.sources,
    "wide-streams": interfaces.streams,
    "wide-commands": interfaces.commands,
    "wide-sending": wide.sending,
    "wide-receiving": wide.receiving,
    "soak": soak.soak,
}

ALL = DEFAULT | ON_REQUEST


def named(name: str) -> list[str]:
    """The row of that name, or the group: `fanout` is every `fanout-...`."""
    return [row for row in ALL if name in (row, row.partition("-")[0])]
