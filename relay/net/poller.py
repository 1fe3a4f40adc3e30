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

TURN_SECS = 0.002  # The longest turn, so that timers and probes are never far behind.


class Poller:
    def __init__(self, selector: selectors.DefaultSelector, turn_sockets: int) -> None:
        self._selector = selector
        self._turn_sockets = turn_sockets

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
            await self._serve_ready()

    async def _serve_ready(self) -> None:
        turn_ends, served = perf_counter() + TURN_SECS, 0
        for key, events in self._selector.select(0):
            if served == self._turn_sockets or perf_counter() > turn_ends:
                await trio.lowlevel.checkpoint()
                turn_ends, served = perf_counter() + TURN_SECS, 0
            key.data(events)
            served += 1


@asynccontextmanager
async def open_poller(turn_sockets: int = 64) -> AsyncIterator[Poller]:
    """`turn_sockets` bounds the work of the tasks that one turn wakes, which no clock here sees."""
    with selectors.DefaultSelector() as selector:
        async with background() as nursery:
            poller = Poller(selector, turn_sockets)
            nursery.start_soon(poller.run)
            yield poller
