"""Figures, and how they stand against their targets, as text, Markdown or JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

LINEAR = 1.5  # The cost of an item may grow this much with their number, as caches overflow.


@dataclass(frozen=True)
class Result:
    what: str
    value: float
    unit: str
    target: str = ""
    met: bool | None = None


@dataclass
class Table:
    title: str
    figures: dict[str, Mapping[str, float]] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def compare(self, what: str, value: float, unit: str = "x") -> None:
        self.results.append(Result(what, value, unit))

    def at_least(self, what: str, value: float, target: float, unit: str = "x") -> None:
        self.results.append(Result(what, value, unit, f"≥ {target:g}{unit}", value >= target))

    def at_most(self, what: str, value: float, target: float, unit: str = "x") -> None:
        self.results.append(Result(what, value, unit, f"≤ {target:g}{unit}", value <= target))

    def render(self, *, markdown: bool) -> str:
        blocks = [f"### {self.title}" if markdown else f"{self.title}\n{'=' * len(self.title)}"]
        if self.figures:
            columns = list(dict.fromkeys(name for row in self.figures.values() for name in row))
            rows = [
                [label, *(_number(row[name]) if name in row else "" for name in columns)]
                for label, row in self.figures.items()
            ]
            blocks.append(_grid(["", *columns], rows, markdown))
        if self.results:
            verdicts = {True: "met", False: "MISSED", None: ""}
            rows = [
                [
                    result.what,
                    _number(result.value) + result.unit,
                    result.target,
                    verdicts[result.met],
                ]
                for result in self.results
            ]
            blocks.append(_grid(["", "measured", "target", ""], rows, markdown))
        return "\n\n".join(blocks + self.notes) + "\n"


def _number(value: float) -> str:
    """Three digits, or more where they are all before the point."""
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _grid(head: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool) -> str:
    if markdown:
        rule = ["---"] + ["---:"] * (len(head) - 1)
        return "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *rows])
    first, *others = (max(map(len, column)) for column in zip(head, *rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], others, strict=True)]).rstrip()
        for row in [head, *rows]
    )
