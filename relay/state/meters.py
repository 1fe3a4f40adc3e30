"""Where events are counted, at next to no cost, until the metrics come for them.

OpenTelemetry takes longer to import than the rest of the node takes to start, so nothing that
counts has to know it. Each name is described in `serve.metrics.catalog`. Labels are fixed words,
never a client's text.
"""

from collections import deque

type Labels = tuple[tuple[str, str], ...]
type Values = dict[tuple[str, Labels], float]
type Sample = tuple[str, Labels, float]

MAX_SAMPLES = 50_000  # The metrics come for them long before, unless they are turned off.


class Meters:
    def __init__(self) -> None:
        self.values: Values = {}
        self.samples = deque[Sample](maxlen=MAX_SAMPLES)

    def count(self, name: str, by: int = 1, **labels: str) -> None:
        series = name, tuple(labels.items())
        self.values[series] = self.values.get(series, 0) + by

    def set(self, name: str, value: float, **labels: str) -> None:
        self.values[name, tuple(labels.items())] = value

    def record(self, name: str, value: float, **labels: str) -> None:
        """One observation for a histogram."""
        self.samples.append((name, tuple(labels.items()), value))

    def take_samples(self) -> deque[Sample]:
        taken, self.samples = self.samples, deque(maxlen=MAX_SAMPLES)
        return taken
