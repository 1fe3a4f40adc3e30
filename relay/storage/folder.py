"""The state folder, which one node at a time may use."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from relay.config.errors import BadSetting
from relay.state.problems import Problems


def default_state_dir(port: int) -> Path:
    return platformdirs.user_state_path("relay") / str(port)


@contextmanager
def locked(folder: Path, problems: Problems) -> Iterator[None]:
    """Make the folder and hold it. One that cannot be made is reported, and the node goes on."""
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)  # The folder itself, as it may be read-only.
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadSetting(
                f"another node is using {folder}; give this one its own port or --state-dir"
            ) from None
        except OSError as error:
            outcome = "nothing will survive a restart"
            problems.report(
                "state folder", "disk", f"cannot use {folder}: {error.strerror}", outcome=outcome
            )
        else:
            for draft in folder.glob(".*.draft"):  # Left by a kill in the middle of a write.
                with suppress(OSError):
                    draft.unlink()
        yield
