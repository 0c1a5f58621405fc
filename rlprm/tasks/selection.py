"""Choosing problems by what their columns hold, mixing datasets, and holding part of one out."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from itertools import chain, cycle, islice
from typing import Any

from rlprm.arithmetic import format_number
from rlprm.errors import UserError
from rlprm.files.records import is_blank
from rlprm.tasks.readers.plain import normalise
from rlprm.types import Problem

Value = str | bool | int | float
Conditions = dict[str, Value | list[Value] | None]
"""For each column, the value or values to keep; None keeps any."""

_SHOWN = 20
_LARGEST_MIXTURE = 20_000_000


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


def mix(datasets: Sequence[Sequence[Problem]], weights: Sequence[float]) -> list[Problem]:
    """An epoch in which each dataset has its weight's share. Nothing is dropped; datasets repeat to fill it."""
    scale = max(len(dataset) / weight for dataset, weight in zip(datasets, weights, strict=True))
    if scale * sum(weights) > _LARGEST_MIXTURE:
        raise UserError(f"These weights make an epoch of over {_LARGEST_MIXTURE:,} problems. Bring them closer.")
    parts = (islice(cycle(dataset), round(scale * weight)) for dataset, weight in zip(datasets, weights, strict=True))
    return [*chain(*parts)]


def hold_out(problems: Sequence[Problem], share: float, by: str | None = None) -> tuple[list[Problem], list[Problem]]:
    """The problems kept and those held out. Those with one value in the column `by`, or one document, stay together."""
    names = [_group(problem, by) for problem in problems]
    if len(set(names)) == 1 and problems[0].file and not by:  # all ask about one file, so it cannot be held out
        names = [problem.query.question for problem in problems]
    groups: dict[str, list[Problem]] = {}
    for name, problem in zip(names, problems, strict=True):
        groups.setdefault(name, []).append(problem)
    held: list[Problem] = []
    for name in sorted(groups, key=lambda name: sha256(name.encode(errors="replace")).digest()):
        if len(held) >= share * len(problems):
            break
        held += groups.pop(name)
    if not groups:
        raise UserError("data.validation: that share leaves nothing to train on. Lower it, or make it null.")
    return [problem for name, problem in zip(names, problems, strict=True) if name in groups], held


def _group(problem: Problem, column: str | None) -> str:
    if column and (values := values_in(problem, column)):
        return min(values)
    query = problem.query
    return problem.file.name if problem.file else query.document or query.context or query.question
