"""Usage counts added up by flag, for /v1/usage and the fleet page."""

from itertools import batched

import trio

from relay.flags.flag import FlagId
from relay.state.usage import Entry, Tally

ITEMS_PER_TURN = 2000  # A few milliseconds.


class Use:
    """All the answers that one flag has given."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.times = 0

    @property
    def age_secs(self) -> float | None:
        """Since the last of them."""
        return min((entry.age_secs for entry in self.entries), default=None)


UNUSED = Use()


async def uses_by_flag(totals: Tally) -> dict[FlagId, Use]:
    """It takes turns with the node's work."""
    uses: dict[FlagId, Use] = {}
    for entries in batched(list(totals), ITEMS_PER_TURN, strict=False):
        for entry in entries:
            use = uses.setdefault((entry.answer.flag_set, entry.answer.key), Use())
            use.entries.append(entry)
            use.times += entry.times
        await trio.lowlevel.checkpoint()
    return uses
