"""What credit rules share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev


@dataclass(frozen=True)
class ScoredSteps:
    """A rollout as a credit rule sees it: one or more steps, each with a score."""

    scores: Sequence[float]
    """The probability that each step is right."""
    lengths: Sequence[int]
    """The tokens in each step."""
    complete: bool = True
    """False if the rollout was cut off, or has a step that the scorer could not read."""
    texts: Sequence[str] = ()
    correct: bool | None = None
    """Whether the answer is right; None where there is no gold answer."""


def spread(values: Sequence[float]) -> float:
    return stdev(values) if len(values) > 1 else 0.0


def standardise(values: Sequence[float], min_spread: float) -> list[float]:
    """z-scores. The floor under the spread keeps a scorer's noise from being blown up to full size."""
    deviation = spread(values)
    if deviation == 0:
        return [0.0] * len(values)
    mean = fmean(values)
    return [(value - mean) / (max(deviation, min_spread) + 1e-6) for value in values]


def suffix_sums(rewards: Sequence[float]) -> list[float]:
    """The return from each step."""
    return list(accumulate(reversed(rewards)))[::-1]
