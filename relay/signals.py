"""How tasks wait: for a change, with no queue to fill, or for the next look at the clock."""

from collections.abc import Callable

import trio

_PAST_THE_TICK = 1e-6  # So that rounding never gives the same tick twice.


class Signal:
    """An event that can fire again and again, and that holds nothing while nobody waits."""

    __slots__ = ("_next",)

    def __init__(self) -> None:
        self._next: trio.Event | None = None

    def fire(self) -> None:
        if self._next is not None:
            self._next.set()
            self._next = None

    async def wait(self) -> None:
        """Until the next `fire`. Look at the state first, with no checkpoint in between."""
        if self._next is None:
            self._next = trio.Event()
        await self._next.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


async def next_tick(secs: float) -> None:
    """Sleep for at most `secs`, until a multiple of it.

    Waking up is most of what an idle node costs, and tasks that look at something now and then
    wake together this way.
    """
    await trio.sleep_until(tick_after(secs))


def tick_after(secs: float) -> float:
    return (trio.current_time() // secs + 1) * secs + _PAST_THE_TICK
