"""What every row is given: the servers, and how long to measure for."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import Missing
from benchmarks.report import Table
from benchmarks.servers import Servers


@dataclass(frozen=True)
class Run:
    servers: Servers
    quick: bool
    soak_minutes: float

    def rounds(self, full: int) -> int:
        return max(3, full // 4) if self.quick else full

    @property
    def load_secs(self) -> int:
        return 1 if self.quick else 3


@contextlib.contextmanager
def if_installed(table: Table) -> Iterator[None]:
    """Leave out a comparison whose program is missing, and say so in the table."""
    try:
        yield
    except Missing as missing:
        table.notes.append(f"{missing}.")
