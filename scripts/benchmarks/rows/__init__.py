"""The rows, by name. Each fills one table, whose title is its docstring."""

from collections.abc import Callable

from benchmarks.report import Table
from benchmarks.rows import links, polling, sync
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
    "keys": polling.keys,
}

ON_REQUEST: dict[str, Row] = {}

ALL = DEFAULT | ON_REQUEST


def named(name: str) -> list[str]:
    """The row of that name, or the group: `fanout` is every `fanout-...`."""
    return [row for row in ALL if name in (row, row.partition("-")[0])]
