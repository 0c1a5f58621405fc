"""95% intervals."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import binomtest, norm

_RESAMPLES = 1000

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


def mean_interval(values: np.ndarray) -> Interval | None:
    """By resampling the values. None if they are all the same, since that would claim certainty."""
    if len(np.unique(values)) < 2:
        return None
    return cluster_interval(lambda counts: float(values @ counts / counts.sum()), range(len(values)))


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
