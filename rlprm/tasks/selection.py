"""Choosing problems by what their columns hold."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlprm.errors import UserError
from rlprm.tasks.readers.columns import normalise
from rlprm.tasks.readers.values import format_number, is_blank
from rlprm.types import Problem

Value = str | bool | int | float
Conditions = dict[str, Value | list[Value] | None]
"""For each column, the value or values to keep; None keeps any."""

_SHOWN = 20


def select(problems: Sequence[Problem], conditions: Conditions) -> list[Problem]:
    """Those that meet every condition. It is an error if none does."""
    kept = list(problems)
    for column, wanted in conditions.items():
        if wanted is None:
            continue
        if normalise(column) not in map(normalise, names := column_names(problems)):
            raise UserError(f"there is no column '{column}' to select rows by (there are: {_listed(names)}).")
        found = [values_in(problem, column) for problem in kept]
        kept = [problem for problem, values in zip(kept, found, strict=True) if values & _values(wanted)]
        if not kept:
            counts = Counter(value for values in found for value in sorted(values))
            others = _listed([f"{value!r:.60} in {count:,}" for value, count in counts.most_common()])
            raise UserError(f"no row is left whose '{column}' is {wanted!r} (it holds: {others or 'nothing'}).")
    return kept


def column_names(problems: Sequence[Problem]) -> list[str]:
    return [*dict.fromkeys(name for problem in problems for name in ("id", *problem.columns))]


def values_in(problem: Problem, column: str) -> set[str]:
    """What it holds there, spelt alike whether it came from a recipe, JSON or a spreadsheet."""
    cells = {normalise(name): cell for name, cell in {"id": problem.id, **problem.columns}.items()}
    return _values(cells.get(normalise(column)))


def _values(cell: Any) -> set[str]:
    items = (item for item in (cell if isinstance(cell, list | tuple) else [cell]) if not is_blank(item))
    return {format_number(item) if isinstance(item, float) else str(item).strip().casefold() for item in items}


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + ", ..." * (len(names) > _SHOWN)
