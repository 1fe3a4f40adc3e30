"""What a fan-out loop needs of a subscriber's transport, and no more."""

from collections.abc import Callable
from typing import Protocol


class Outlet(Protocol):
    """A stream of messages that is pushed to with no await and no task switch."""

    on_ready: Callable[[], None] | None
    """Called when `unsent` falls to 0 after a `send_nowait` that could not finish at once.

    It may send again. It is never called from inside `send_nowait`.
    """

    @property
    def unsent(self) -> int:
        """Bytes of accepted messages that have not reached the kernel. At 0, send another."""

    def send_nowait(self, *parts: bytes) -> None:
        """Send the parts as one message, as far as flow control and the kernel allow.

        The rest follows by itself. Large parts are referred to, not copied. A dead peer raises
        nothing here: its handler is cancelled.
        """

    def abandon(self) -> None:
        """Send no more, and let the stream end without waiting for what is unsent."""
