"""Files that are whole or absent, whenever the power goes."""

import os
import tempfile
from pathlib import Path


def write_atomically(path: Path, *data: bytes, mode: int = 0o600) -> None:
    """Replace `path` with `data`, durably. It blocks, so a node calls it in a thread."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".draft")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.writelines(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
