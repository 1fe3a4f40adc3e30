"""The rollback floor: how recent a source's flags have ever been, and whose they were.

It has a file of its own, so that it outlives a snapshot that is damaged, turned off or sealed with
an old secret. Whoever can serve an old export still cannot take the node back to it.
"""

import logging
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, UnsetType

from relay.storage.disk import write_atomically

log = logging.getLogger(__name__)


class Floor(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    current_at: Annotated[float, msgspec.Meta(ge=0, lt=1e11)]
    """As Unix time."""
    team: str | UnsetType | None = UNSET
    """None for every team, and unset while the node does not know."""

    @staticmethod
    def read(path: Path) -> Floor:
        try:
            return msgspec.json.decode(path.read_bytes(), type=Floor)
        except FileNotFoundError, NotADirectoryError:
            pass
        except (OSError, ValueError, RecursionError) as error:
            log.error("ignoring the rollback floor %s: %s", path, error)
        return Floor(current_at=0)

    def write(self, path: Path) -> None:
        write_atomically(path, msgspec.json.encode(self) + b"\n")
