"""Telling any number of tasks that something changed, with no queue to fill."""

from collections.abc import Callable

import trio


class Signal:
    def __init__(self) -> None:
        self._next = trio.Event()

    def fire(self) -> None:
        fired, self._next = self._next, trio.Event()
        fired.set()

    async def wait(self) -> None:
        """Until the next `fire`. Look at the state first, with no checkpoint in between."""
        await self._next.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._next.wait()
