"""Where events are counted, at next to no cost, until the metrics come for them.

OpenTelemetry takes longer to import than the rest of the node takes to start, so nothing that
counts has to know it. Labels are fixed words, never a client's text.
"""

from collections import Counter, deque

type Labels = tuple[tuple[str, str], ...]

MAX_SAMPLES = 100_000  # Far more than come between two collections.


class Meters:
    def __init__(self) -> None:
        self.counts = Counter[tuple[str, Labels]]()
        self.samples = deque[tuple[str, Labels, float]](maxlen=MAX_SAMPLES)

    def count(self, name: str, by: int = 1, **labels: str) -> None:
        self.counts[name, tuple(labels.items())] += by

    def record(self, name: str, value: float, **labels: str) -> None:
        """One observation for a histogram."""
        self.samples.append((name, tuple(labels.items()), value))
