"""Small tools for waiting, and for background tasks that the caller need not know of."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from relay.signals import Signal

# A reader that takes less than this in a whole stall period only pretends to read.
MIN_PROGRESS_BYTES = 64 * 1024


async def wait_sent(unsent: Callable[[], int], sent: Signal, stall_secs: float) -> bool:
    """Wait until nothing is unsent. Return False if the peer stalls first."""
    while before := unsent():
        with trio.move_on_after(stall_secs):
            await sent.wait()
            continue
        if unsent() > max(0, before - MIN_PROGRESS_BYTES):
            return False
    return True


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """Open a nursery whose tasks end with the block, and which does not wrap a lone error."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
            nursery.cancel_scope.cancel()
        return
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        lone = group.exceptions[0]
    raise lone  # Out here, so that the group does not become its context.
