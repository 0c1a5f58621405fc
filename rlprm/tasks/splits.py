"""Mixing datasets, and holding part of one out."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import cycle, islice

from rlprm.errors import UserError
from rlprm.tasks.selection import values_in
from rlprm.types import Problem

_LARGEST_MIXTURE = 20_000_000


def mix(datasets: Sequence[Sequence[Problem]], weights: Sequence[float]) -> list[Problem]:
    """An epoch in which each dataset has its weight's share. Nothing is dropped; datasets repeat to fill it."""
    scale = max(len(dataset) / weight for dataset, weight in zip(datasets, weights, strict=True))
    if scale * sum(weights) > _LARGEST_MIXTURE:
        raise UserError(
            f"These weights make an epoch of over {_LARGEST_MIXTURE:,} problems. Bring them closer together."
        )
    return [
        problem
        for dataset, weight in zip(datasets, weights, strict=True)
        for problem in islice(cycle(dataset), round(scale * weight))
    ]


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
        raise UserError(
            "data.validation: holding out that share leaves nothing to train on. Lower it, or make it null."
        )
    return [problem for name, problem in zip(names, problems, strict=True) if name in groups], held


def _group(problem: Problem, column: str | None) -> str:
    if column and (values := values_in(problem, column)):
        return min(values)
    return (
        problem.file.name if problem.file else problem.query.document or problem.query.context or problem.query.question
    )
