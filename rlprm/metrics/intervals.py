"""95% intervals."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import binomtest

_RESAMPLES = 1000

Interval = tuple[float, float]


def wilson_interval(outcomes: Sequence[bool]) -> Interval:
    """For the share that is true."""
    low, high = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return float(low), float(high)


def mean_interval(values: np.ndarray) -> Interval | None:
    """By resampling the values."""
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
