"""How well probabilities predict labels. Items can be weighted, which makes a bootstrap cheap."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from typing import Any

import numpy as np

from rlprm.metrics.estimates import cluster_interval
from rlprm.types import LabelledTrace


class BinaryScores:
    """Probabilities with their labels. Each figure is None where it is undefined."""

    def __init__(self, pairs: Sequence[tuple[float, bool]], bins: int = 10) -> None:
        self._p, self._y = np.array(pairs, dtype=float).reshape(-1, 2).T
        self._level = np.unique(self._p, return_inverse=True)[1]
        self._bin = np.minimum((self._p * bins).astype(int), bins - 1)
        self._ones = np.ones_like(self._p)

    def auroc(self, weights: np.ndarray | None = None) -> float | None:
        """The chance that a true item scores above a false one; a tie counts as half."""
        weights = self._ones if weights is None else weights
        true, false = (np.bincount(self._level, weights * side) for side in (self._y, 1 - self._y))
        pairs = true.sum() * false.sum()
        return float(true @ (false.cumsum() - false / 2) / pairs) if pairs else None

    def ece(self, weights: np.ndarray | None = None) -> float | None:
        """Over bins of equal width, the last one closed."""
        weights = self._ones if weights is None else weights
        gaps = np.bincount(self._bin, weights * (self._p - self._y))
        return float(np.abs(gaps).sum() / weights.sum()) if weights.sum() else None

    def brier(self, weights: np.ndarray | None = None) -> float | None:
        weights = self._ones if weights is None else weights
        return float(weights @ (self._p - self._y) ** 2 / weights.sum()) if weights.sum() else None

    def reliability(self) -> list[dict[str, float]]:
        """For each bin that is not empty: its size, its mean probability, and the share of it that is true."""
        members = [self._bin == number for number in np.unique(self._bin)]
        return [
            {"steps": int(each.sum()), "score": float(self._p[each].mean()), "right": float(self._y[each].mean())}
            for each in members
        ]


Scored = tuple[LabelledTrace, Sequence[float | None]]
Metrics = dict[str, Any]


@dataclass(frozen=True)
class CountedStep:
    score: float | None
    label: bool
    error: str | None
    problem: str


def counted_steps(scored: Sequence[Scored]) -> Iterator[CountedStep]:
    """Traces that name the same `tree` are branches of one solution, whose shared steps count once."""
    seen: set[object] = set()
    for labelled, scores in scored:
        end = len(scores) if labelled.first_error is None else labelled.first_error + 1
        tree, problem = labelled.about.get("tree"), _problem(labelled)
        for index, (score, label, error) in enumerate(
            islice(zip(scores, labelled.labels, labelled.errors, strict=True), end)
        ):
            place = str(tree), problem, labelled.trace.steps[: index + 1]
            if label is not None and place not in seen:
                yield CountedStep(score, label, error, problem)
                seen |= {place} if tree else set()


def evaluate(scored: Sequence[Scored], threshold: float = 0.5, whole_traces: bool = True) -> Metrics:
    """Overall, and by each domain, generating model and type of error that the labels name.

    F1 needs `whole_traces`, and not single steps that were sampled from them.
    """
    metrics = _measure(scored, threshold, whole_traces)
    steps = [step for step in counted_steps(scored) if step.score is not None]
    metrics["reliability"] = _forecasts(steps).reliability()
    for key in ("domain", "generator"):
        slices: defaultdict[str, list[Scored]] = defaultdict(list)
        for item in scored:
            slices[str(item[0].about.get(key) or "")].append(item)
        metrics[f"by_{key}"] = {
            name: _measure(slices[name], threshold, whole_traces) for name in sorted(slices) if name
        }
    types = sorted({step.error for step in steps if step.error and not step.label})
    metrics["by_error"] = {error: _against_right_steps(steps, error, threshold) for error in types}
    return metrics


def _measure(scored: Sequence[Scored], threshold: float, whole_traces: bool) -> Metrics:
    counted = list(counted_steps(scored))
    steps = [step for step in counted if step.score is not None]
    forecasts, problems = _forecasts(steps), [step.problem for step in steps]
    metrics: Metrics = {"traces": len(scored), "steps": len(steps), "unscored_steps": len(counted) - len(steps)}
    metrics |= {
        "wrong_steps": sum(not step.label for step in steps),
        **_first_errors(scored if whole_traces else [], threshold),
    }
    for name in ("auroc", "ece", "brier"):
        metrics |= _with_interval(name, getattr(forecasts, name), problems)
    return metrics


def _first_errors(scored: Sequence[Scored], threshold: float) -> Metrics:
    """ProcessBench's metrics, for the traces whose labels say where the first error is, or that there is none."""
    known = [(item, scores) for item, scores in scored if item.labels and None not in item.labels[: item.first_error]]
    flawed = np.array([item.first_error is not None for item, _ in known], dtype=bool)
    hits = np.array([_finds_first_error(item, scores, threshold) for item, scores in known], dtype=bool)

    def accuracy(among: np.ndarray, weights: Any = 1) -> float | None:
        return float((hits * among * weights).sum() / total) if (total := (among * weights).sum()) else None

    def f1(weights: Any = 1) -> float | None:
        on_flawed, on_sound = accuracy(flawed, weights), accuracy(~flawed, weights)
        if on_flawed is None or on_sound is None:
            return None
        return 2 * on_flawed * on_sound / (on_flawed + on_sound or 1)

    metrics = _with_interval("f1", f1, [_problem(item) for item, _ in known])
    return metrics | {"accuracy_on_flawed": accuracy(flawed), "accuracy_on_sound": accuracy(~flawed)}


def _finds_first_error(labelled: LabelledTrace, scores: Sequence[float | None], threshold: float) -> bool:
    """A step with no score before the first that fails makes it a miss."""
    for index, score in enumerate(scores):
        if score is None or score < threshold:
            return score is not None and index == labelled.first_error
    return labelled.first_error is None


def _against_right_steps(steps: Sequence[CountedStep], error: str, threshold: float) -> Metrics:
    chosen = [step for step in steps if step.label or step.error == error]
    caught = [(step.score or 0.0) < threshold for step in chosen if not step.label]
    metrics = _with_interval("auroc", _forecasts(chosen).auroc, [step.problem for step in chosen])
    return {"wrong_steps": len(caught), "caught": sum(caught) / len(caught), **metrics}


def _with_interval(name: str, statistic: Callable[..., float | None], problems: Sequence[str]) -> Metrics:
    value = statistic()
    return {name: value, f"{name}_interval": None if value is None else cluster_interval(statistic, problems)}


def _forecasts(steps: Sequence[CountedStep]) -> BinaryScores:
    return BinaryScores([(step.score or 0.0, step.label) for step in steps])


def _problem(labelled: LabelledTrace) -> str:
    query = labelled.trace.query
    return sha256(f"{query.question}\n{query.context}".encode(errors="replace")).hexdigest()[:16]
