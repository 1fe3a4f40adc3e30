"""Waiting in trio for peers that run on threads or on asyncio."""

import asyncio
import functools
import threading
from contextlib import suppress

import trio

from tests.support.nodes import PATIENCE_SECS


async def result_of(future):
    """Wait for a concurrent.futures.Future. Cancelling the wait leaves the future running."""
    done, token = trio.Event(), trio.lowlevel.current_trio_token()

    def wake(_):
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(done.set)

    future.add_done_callback(wake)
    with trio.fail_after(PATIENCE_SECS):
        await done.wait()
    return future.result()


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="asyncio peers", daemon=True).start()
    return loop


def on_asyncio(coroutine):
    """Start it on the one asyncio loop of this process, and return its future."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())
