"""One budget for the requests that all connections hold, read or not.

A request is read before its key can be checked, so a limit on each would still let any stranger
fill the node's memory with many. Small requests are never refused, so probes and subscribers get
through while the budget is spent.
"""

BUDGET_BYTES = 64 << 20  # Room for 64 of the largest requests at once.
FREE_BYTES = 64 << 10  # What any connection may hold: about what its TLS takes anyway.

SPENT = f"this node holds {BUDGET_BYTES} bytes of large requests, which is its limit; try again"


class Budget:
    def __init__(self) -> None:
        self.left = BUDGET_BYTES


class Share:
    """What one connection holds. Its owner sets it to 0 at the end."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def resize(self, size: int) -> bool:
        """Return False if it has grown past the budget, and so should shrink again."""
        growth = max(size, FREE_BYTES) - max(self.size, FREE_BYTES)
        self.size = size
        self._budget.left -= growth
        return growth <= 0 or self._budget.left >= 0
