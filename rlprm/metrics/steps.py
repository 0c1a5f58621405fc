"""How well step scores predict step labels. Only the steps up to a trace's first error count."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import brier_score_loss, roc_auc_score

from rlprm.metrics.estimates import cluster_interval, weighted_mean
from rlprm.types import LabelledTrace

Scored = tuple[LabelledTrace, Sequence[float | None]]
Metrics = dict[str, Any]


class BinaryScores:
    """Probabilities with their labels. A metric is None where it is undefined.

    A bootstrap calls the `resampled_` methods a thousand times, with how often it drew each item. They do without
    scikit-learn, whose input checks take many times longer than the arithmetic.
    """

    def __init__(self, pairs: Sequence[tuple[float, bool]], bins: int = 10) -> None:
        self._p, self._y = np.array(pairs, dtype=float).reshape(-1, 2).T
        self._rank = np.unique(self._p, return_inverse=True)[1]
        self._bin = np.minimum((self._p * bins).astype(int), bins - 1)

    def auroc(self) -> float | None:
        return float(roc_auc_score(self._y, self._p)) if len(set(self._y)) > 1 else None

    def brier(self) -> float | None:
        return float(brier_score_loss(self._y, self._p)) if len(self._y) else None

    def ece(self, counts: np.ndarray | None = None) -> float | None:
        """Expected calibration error, over bins of equal width. With `counts`, of a bootstrap's draw."""
        counts = np.ones_like(self._p) if counts is None else counts
        gaps = np.bincount(self._bin, counts * (self._p - self._y))
        return float(np.abs(gaps).sum() / counts.sum()) if counts.sum() else None

    def reliability(self) -> list[dict[str, float]]:
        """For each bin that is not empty: its size, its mean probability, and the share of it that is true."""
        if not ((self._p >= 0) & (self._p <= 1)).all():  # rewards for turns need be no probabilities
            return []
        members = [self._bin == number for number in np.unique(self._bin)]
        return [
            {"steps": int(each.sum()), "score": float(self._p[each].mean()), "right": float(self._y[each].mean())}
            for each in members
        ]

    def resampled_auroc(self, counts: np.ndarray) -> float | None:
        true, false = (np.bincount(self._rank, counts * side) for side in (self._y, 1 - self._y))
        pairs = true.sum() * false.sum()
        return float(true @ (false.cumsum() - false / 2) / pairs) if pairs else None

    def resampled_brier(self, counts: np.ndarray) -> float | None:
        return weighted_mean((self._p - self._y) ** 2, counts)


class CountedStep(NamedTuple):
    score: float | None
    label: bool
    error: str | None
    problem: str


def counted_steps(scored: Sequence[Scored]) -> Iterator[CountedStep]:
    """Traces that name the same `tree` are branches of one solution, whose shared steps count once."""
    seen: set[object] = set()
    for labelled, scores in scored:
        end = len(scores) if labelled.first_error is None else labelled.first_error + 1
        tree, problem = labelled.about.get("tree"), question_key(labelled)
        steps = zip(scores, labelled.labels, labelled.errors, strict=True)
        for index, (score, label, error) in enumerate(islice(steps, end)):
            place = str(tree), problem, labelled.trace.steps[: index + 1]
            if label is not None and place not in seen:
                yield CountedStep(score, label, error, problem)
                seen |= {place} if tree else set()


def evaluate(scored: Sequence[Scored], threshold: float = 0.5, whole_traces: bool = True) -> Metrics:
    """Overall, and by each domain, generating model and type of error that the labels name.

    F1 needs `whole_traces`, and not single steps that were sampled from them.
    """
    measure = partial(_measure, threshold=threshold, whole_traces=whole_traces)
    steps = [step for step in counted_steps(scored) if step.score is not None]
    metrics = measure(scored) | {"reliability": _binary(steps).reliability()}
    for key in ("domain", "generator"):
        slices = defaultdict(list)
        for item in scored:
            slices[str(item[0].about.get(key) or "")].append(item)
        metrics[f"by_{key}"] = {name: measure(slices[name]) for name in sorted(slices) if name}
    types = sorted({step.error for step in steps if step.error and not step.label})
    return metrics | {"by_error": {error: _against_right_steps(steps, error, threshold) for error in types}}


def _measure(scored: Sequence[Scored], threshold: float, whole_traces: bool) -> Metrics:
    counted = list(counted_steps(scored))
    steps = [step for step in counted if step.score is not None]
    binary, problems = _binary(steps), [step.problem for step in steps]
    return {
        "traces": len(scored),
        "steps": len(steps),
        "unscored_steps": len(counted) - len(steps),
        "wrong_steps": sum(not step.label for step in steps),
        **_first_errors(scored if whole_traces else [], threshold),
        **with_interval("auroc", binary.auroc(), binary.resampled_auroc, problems),
        **with_interval("ece", binary.ece(), binary.ece, problems),
        **with_interval("brier", binary.brier(), binary.resampled_brier, problems),
    }


def _first_errors(scored: Sequence[Scored], threshold: float) -> Metrics:
    """ProcessBench's metrics, for the traces whose labels say where the first error is, or that there is none."""
    known = [(item, scores) for item, scores in scored if item.labels and None not in item.labels[: item.first_error]]
    flawed = np.array([item.first_error is not None for item, _ in known], dtype=bool)
    hits = np.array([_finds_first_error(item, scores, threshold) for item, scores in known], dtype=float)

    def f1(counts: np.ndarray | int) -> float | None:
        on_flawed, on_sound = weighted_mean(hits, counts * flawed), weighted_mean(hits, counts * ~flawed)
        if on_flawed is None or on_sound is None:
            return None
        return 2 * on_flawed * on_sound / (on_flawed + on_sound or 1)

    accuracies = {"accuracy_on_flawed": weighted_mean(hits, flawed), "accuracy_on_sound": weighted_mean(hits, ~flawed)}
    return with_interval("f1", f1(1), f1, [question_key(item) for item, _ in known]) | accuracies


def _finds_first_error(labelled: LabelledTrace, scores: Sequence[float | None], threshold: float) -> bool:
    """A step with no score before the first that fails makes it a miss."""
    for index, score in enumerate(scores):
        if score is None or score < threshold:
            return score is not None and index == labelled.first_error
    return labelled.first_error is None


def _against_right_steps(steps: Sequence[CountedStep], error: str, threshold: float) -> Metrics:
    chosen = [step for step in steps if step.label or step.error == error]
    binary, caught = _binary(chosen), [(step.score or 0.0) < threshold for step in chosen if not step.label]
    auroc = with_interval("auroc", binary.auroc(), binary.resampled_auroc, [step.problem for step in chosen])
    return {"wrong_steps": len(caught), "caught": sum(caught) / len(caught), **auroc}


def with_interval(name: str, value: float | None, resampled: Callable[..., Any], problems: Sequence[str]) -> Metrics:
    return {name: value, f"{name}_interval": None if value is None else cluster_interval(resampled, problems)}


def _binary(steps: Sequence[CountedStep]) -> BinaryScores:
    return BinaryScores([(step.score or 0.0, step.label) for step in steps])


def question_key(labelled: LabelledTrace) -> str:
    query = labelled.trace.query
    return sha256(f"{query.question}\n{query.context}".encode(errors="replace")).hexdigest()[:16]
