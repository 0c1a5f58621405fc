"""Estimates with 95% intervals: of shares, of any statistic by the bootstrap, and of means over seeds and problems."""

from collections.abc import Callable, Sequence
from functools import partial
from math import comb, exp, sqrt
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit
from scipy.stats import binomtest, norm

ALPHA, POWER = 0.05, 0.8
_RESAMPLES = 1000
_LEAST_LOG_P = -50

Interval = tuple[float, float]


def wilson_interval(outcomes: Sequence[bool]) -> Interval:
    """For the share that is true."""
    low, high = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return float(low), float(high)


def paired_gain(before: Sequence[bool], after: Sequence[bool]) -> tuple[float, Interval]:
    """The change in the share that is true of the same problems, and Tango's score interval, to 0.01 points.

    That holds every change which a score test would not reject, so it has a width even if no outcome differs.
    """
    changes = np.subtract(after, before, dtype=int)
    size, gained, lost = len(changes), int(np.sum(changes > 0)), int(np.sum(changes < 0))
    change = np.arange(-10_000, 10_001) / 10_000
    # The likeliest chance of a loss, given the change, is the root of a quadratic.
    linear, constant = (2 * size - gained + lost) * change - gained - lost, -lost * change * (1 - change)
    loss = (np.sqrt(np.maximum(linear**2 - 8 * size * constant, 0)) - linear) / (4 * size)
    variance = size * (2 * loss + change * (1 - change))
    is_plausible = (gained - lost - size * change) ** 2 <= norm.ppf(0.975) ** 2 * variance
    plausible = np.append(change[is_plausible], changes.mean())
    return float(changes.mean()), (float(plausible.min()), float(plausible.max()))


def weighted_mean(values: np.ndarray, weights: np.ndarray) -> float | None:
    return float(values @ weights / weights.sum()) if weights.sum() else None


def mean_interval(values: Sequence[float]) -> Interval | None:
    """By resampling the values. None if they are all the same, since that would claim certainty."""
    if len(np.unique(values)) < 2:
        return None
    return cluster_interval(partial(weighted_mean, np.asarray(values)), range(len(values)))


def cluster_interval(statistic: Callable[[np.ndarray], float | None], clusters: Sequence[object]) -> Interval | None:
    """A percentile bootstrap that draws whole clusters, such as all the steps written for one question.

    `statistic` takes how many times each item was drawn. None if it is undefined in over a tenth of the draws.
    """
    names, cluster_of = np.unique(list(map(str, clusters)), return_inverse=True)
    if len(names) < 2:
        return None
    rng = np.random.default_rng(0)
    draws = (np.bincount(rng.integers(len(names), size=len(names)), minlength=len(names)) for _ in range(_RESAMPLES))
    values = [value for counts in draws if (value := statistic(counts[cluster_of])) is not None]
    if len(values) < 0.9 * _RESAMPLES:
        return None
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that `k` of a problem's samples, drawn without replacement, hold a right one."""
    k = min(k, samples)
    return 1 - comb(samples - right, k) / comb(samples, k)


class Estimate(NamedTuple):
    """With one seed, or no variation at all, there is only a mean."""

    mean: float
    interval: Interval | None = None
    p_value: float | None = None
    """Two-sided, against a mean of 0."""
    detectable: float | None = None
    """The smallest true mean that a study like this would tell from 0 four times in five."""


def crossed_mean(table: np.ndarray) -> Estimate:
    """The mean of a (seeds, problems) table: one arm's outcomes, or the differences between two arms'.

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
    noise = residual / table.size  # which both variances contain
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
