"""Checking what rewards return, so that a fault in one is named and never trained on."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

from rlprm.errors import UserError
from rlprm.types import Rollout, Verdict


def one_for_each(name: str, results: Any, rollouts: Sequence[Rollout]) -> list[tuple[Any, Rollout]]:
    if (listed := _listed(results)) is None or len(listed) != len(rollouts):
        found = f"{results!r:.80}" if listed is None else f"{len(listed)} results"
        raise UserError(f"The reward '{name}' returned {found} for {len(rollouts)} rollouts. Return one for each.")
    return list(zip(listed, rollouts, strict=True))


def as_score(name: str, score: Any) -> float | None:
    try:
        number = math.nan if score is None else float(score)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.inf
    if math.isinf(number):
        raise UserError(f"The reward '{name}' returned the score {score!r:.80}. Return a finite number, or None.")
    return None if math.isnan(number) else number


def as_verdict(name: str, result: Any, rollout: Rollout) -> Verdict | None:
    if result is None:
        return None
    verdict = result if isinstance(result, Verdict) else Verdict(tuple(_listed(result) or ()))
    scores = tuple(as_score(name, score) for score in verdict.scores)
    if len(scores) != len(rollout.scorable) or any(score is not None and not 0 <= score <= 1 for score in scores):
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.scorable)} steps. "
            "Return a score from 0 to 1, or None, for each of its `step_texts`."
        )
    return replace(verdict, scores=scores)


def as_call_scores(name: str, result: Any, rollout: Rollout) -> list[float] | None:
    if result is None:
        return None
    scores = [None] if (listed := _listed(result)) is None else [as_score(name, score) for score in listed]
    if len(scores) != len(rollout.calls) or None in scores:
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.calls)} calls. "
            "Return a number for each of its `calls`, or None for the whole rollout."
        )
    return [score or 0.0 for score in scores]


def _listed(values: Any) -> list[Any] | None:
    """None unless it holds values in order. An array of no dimensions passes for an `Iterable`, and is none."""
    try:
        items = iter(values)
    except TypeError:
        return None
    return None if isinstance(values, str | Mapping | Set) else list(items)
