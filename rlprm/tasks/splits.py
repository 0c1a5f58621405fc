"""Mixing datasets, and holding part of one out."""

from collections.abc import Sequence
from hashlib import sha256
from itertools import cycle, islice

from rlprm.errors import UserError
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


def hold_out(problems: Sequence[Problem], share: float) -> tuple[list[Problem], list[Problem]]:
    """The problems kept and those held out. Questions on one document stay together."""
    documents: dict[str, list[Problem]] = {}
    for problem in problems:
        documents.setdefault(_document(problem), []).append(problem)
    held: list[Problem] = []
    for document in sorted(documents, key=lambda name: sha256(name.encode(errors="replace")).digest()):
        if len(held) >= share * len(problems):
            break
        held += documents.pop(document)
    if not documents:
        raise UserError(
            "data.validation: holding out that share leaves nothing to train on. Lower it, or make it null."
        )
    return [problem for problem in problems if _document(problem) in documents], held


def _document(problem: Problem) -> str:
    return str(problem.columns.get("document") or problem.query.context or problem.query.question)
