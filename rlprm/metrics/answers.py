"""Accuracy from several samples of each problem."""

from collections.abc import Sequence
from math import comb

import numpy as np

from rlprm.metrics.intervals import Interval, mean_interval


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that `k` of a problem's samples, drawn without replacement, hold a right one."""
    k = min(k, samples)
    return 1 - comb(samples - right, k) / comb(samples, k)


def mean_with_interval(values: Sequence[float]) -> tuple[float, Interval | None]:
    """Of one value for each problem."""
    each = np.asarray(values, dtype=float)
    return float(each.mean()), mean_interval(each)
