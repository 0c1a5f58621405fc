"""A report's content, in no format yet. All of its strings are plain text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from matplotlib.figure import Figure

Style = Literal["percent", "points", "number", "signed", "count", "p"]

_FORMATS = {"percent": ".1f", "points": "+.1f", "number": ".2f", "signed": "+.2f", "count": ",.0f", "p": ".2g"}


@dataclass(frozen=True)
class Measure:
    """Shares are fractions, and are shown out of 100."""

    value: float | None
    style: Style = "number"
    interval: tuple[float, float] | None = None

    def __str__(self) -> str:
        if self.value is None:
            return "n/a"
        shown = self._shown(self.value) + "%" * (self.style == "percent")
        return f"{shown} ({' to '.join(map(self._shown, self.interval))})" if self.interval else shown

    def _shown(self, number: float) -> str:
        return format(number * (100 if self.style in ("percent", "points") else 1), _FORMATS[self.style])


Cell = str | Measure


@dataclass(frozen=True)
class Table:
    name: str
    """Of its CSV file."""
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def flat(self) -> tuple[list[str], list[list[Any]]]:
        """For programs: bare numbers, with the ends of intervals in columns of their own."""
        header: list[str] = []
        columns: list[Sequence[Any]] = []
        for name, *cells in zip(self.header, *self.rows, strict=True):
            header.append(name)
            columns.append([cell.value if isinstance(cell, Measure) else cell for cell in cells])
            if any(intervals := [cell.interval if isinstance(cell, Measure) else None for cell in cells]):
                header += [f"{name}: low", f"{name}: high"]
                columns += zip(*(interval or (None, None) for interval in intervals), strict=True)
        return header, [list(row) for row in zip(*columns, strict=True)]


@dataclass(frozen=True)
class Chart:
    name: str
    description: str
    figure: Figure


@dataclass(frozen=True)
class Viewer:
    groups: dict[str, list[list[dict[str, Any]]]]
    """Under each caption, groups of rollouts as in rollouts.jsonl."""


Block = str | Table | Chart | Viewer


@dataclass(frozen=True)
class Document:
    title: str
    finding: list[str]
    sections: dict[str, list[Block]] = field(default_factory=dict)
    """By heading. An empty one is left out."""

    @property
    def tables(self) -> list[Table]:
        return [block for blocks in self.sections.values() for block in blocks if isinstance(block, Table)]

    @property
    def charts(self) -> list[Chart]:
        return [block for blocks in self.sections.values() for block in blocks if isinstance(block, Chart)]
