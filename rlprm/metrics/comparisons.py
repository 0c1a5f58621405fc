"""Means over seeds and problems, where both are samples and every seed meets the same problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, sqrt

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from rlprm.metrics.intervals import Interval

ALPHA, POWER = 0.05, 0.8
_LEAST_LOG_P = -50


@dataclass(frozen=True)
class Estimate:
    """With one seed, or no variation at all, there is only a mean."""

    mean: float
    interval: Interval | None = None
    p_value: float | None = None
    """Two-sided, against a mean of 0."""
    detectable: float | None = None
    """The smallest true mean that a study like this would tell from 0 four times in five."""


def crossed_mean(table: np.ndarray) -> Estimate:
    """`table` is (seeds, problems): one arm's outcomes, or the differences between two arms'.

    A two-way random-effects analysis. The variance is that of the seeds' means, plus the part due to the choice of
    problems, which more seeds cannot reduce. Their t quantiles are averaged, after Cochran and Cox: with
    Satterthwaite's degrees of freedom, three seeds that agree by luck give a p far too small.
    """
    (seeds, problems), table = table.shape, table.astype(float)
    mean = float(table.mean())
    if seeds < 2 or problems < 2 or table.min() == table.max():
        return Estimate(mean)
    by_seed, by_problem = table.mean(axis=1), table.mean(axis=0)
    residual = np.square(table - by_seed[:, None] - by_problem + mean).sum() / ((seeds - 1) * (problems - 1))
    noise = residual / table.size  # which both spreads contain
    # A few seeds may agree by luck, more closely than the noise in each allows.
    of_seeds = max(by_seed.var(ddof=1) / seeds, noise)
    of_problems = max(by_problem.var(ddof=1) / problems - noise, 0)
    error = sqrt(of_seeds + of_problems)

    def quantile(tail: float) -> float:
        parts = of_seeds * stdtrit(seeds - 1, tail) + of_problems * stdtrit(problems - 1, tail)
        return -float(parts) / error**2

    def excess(log_p: float) -> float:
        return quantile(exp(log_p) / 2) - abs(mean) / error

    p_value = exp(brentq(excess, _LEAST_LOG_P, 0)) if excess(_LEAST_LOG_P) > 0 > excess(0) else float(excess(0) >= 0)
    margin = quantile(ALPHA / 2) * error
    return Estimate(mean, (mean - margin, mean + margin), p_value, margin + quantile(1 - POWER) * error)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that, of the comparisons with no true gap, the chance that any is called is at most the level."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
