"""Estimates with their uncertainty."""

from collections.abc import Sequence

from scipy.stats import binomtest


def wilson_interval(outcomes: Sequence[bool]) -> tuple[float, float]:
    """The 95% interval for the share that is true."""
    low, high = binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    return float(low), float(high)
