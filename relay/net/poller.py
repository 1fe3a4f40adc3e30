"""One task that watches many sockets.

Every subscriber answers a message with a few bytes of bookkeeping. Waking a task for each answer,
and arming its socket again, costs more than sending the message did. So sockets are registered
once, in a selector that trio watches as a whole, and are served by callback.
"""

import selectors
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import perf_counter

import trio

from relay.net.tasks import background

# A turn ends after this long or this many sockets, so that timers and probes are never far behind.
# The count bounds the work of the tasks that a turn wakes, which the clock here cannot see.
TURN_SECS = 0.003
TURN_SOCKETS = 128


class Poller:
    def __init__(self, selector: selectors.DefaultSelector) -> None:
        self._selector = selector

    def watch(self, sock: socket.socket, old: int, new: int, ready: Callable[[int], None]) -> None:
        """Change the events for which `ready` is called. It must not raise."""
        if not old:
            self._selector.register(sock, new, ready)
        elif not new:
            self._selector.unregister(sock)
        else:
            self._selector.modify(sock, new, ready)

    async def run(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._selector)
            turn_ends, served = perf_counter() + TURN_SECS, 0
            for key, events in self._selector.select(0):
                if served == TURN_SOCKETS or perf_counter() > turn_ends:
                    await trio.lowlevel.checkpoint()
                    turn_ends, served = perf_counter() + TURN_SECS, 0
                key.data(events)
                served += 1


@asynccontextmanager
async def open_poller() -> AsyncIterator[Poller]:
    with selectors.DefaultSelector() as selector:
        async with background() as nursery:
            poller = Poller(selector)
            nursery.start_soon(poller.run)
            yield poller
