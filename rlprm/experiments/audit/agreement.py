"""How well a signal's advantages match the reference's."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import numpy as np
from scipy.stats import rankdata

from rlprm.experiments.audit.findings import Agreement, Figure
from rlprm.experiments.audit.reference import Deserts
from rlprm.experiments.audit.signals import Credited
from rlprm.metrics.intervals import cluster_interval
from rlprm.metrics.probabilities import Forecasts
from rlprm.types import Verdict

DECIMALS = 6
"""A mean over tokens leaves rounding error, which must not break a tie."""


def agreement(groups: Sequence[Credited], deserts: Sequence[Sequence[Deserts]]) -> Agreement:
    steps, blamed = [], []
    for number, (credited, own) in enumerate(zip(groups, deserts, strict=True)):
        for index, (rollout, due) in enumerate(zip(credited.scored.group.rollouts, own, strict=True)):
            given = np.round(credited.steps(index), DECIMALS)[rollout.scorable]
            steps += [(number, *pair) for pair in zip(given, np.round(due.advantages, DECIMALS), strict=True)]
            if due.first_error is not None and len(given) > 1:
                blamed.append((number, blame_share(given, due.first_error), 1 / len(given)))
    problem, given, deserved = np.array(steps).reshape(-1, 3).T
    blamed_problem, blame, chance = np.array(blamed).reshape(-1, 3).T
    return Agreement(
        sign=_figure(partial(sign_agreement, given, deserved), problem),
        rank_correlation=_figure(partial(_correlation, rankdata(given), rankdata(deserved)), problem),
        blame=_figure(partial(_mean, blame), blamed_problem),
        blame_by_chance=chance.mean() if blamed else None,
        flat_groups=fmean(each.is_flat for each in groups),
        steps=int(np.count_nonzero(deserved)),
        calibration=_calibration(groups, deserts),
    )


def sign_agreement(given: np.ndarray, deserved: np.ndarray, weights: np.ndarray) -> float | None:
    """The mean of the shares among good steps and among bad ones. No advantage counts as half, so chance is 0.5."""
    agrees = (1 + np.sign(given * deserved)) / 2
    good, bad = (_mean(agrees, weights * side) for side in (deserved > 0, deserved < 0))
    return None if good is None or bad is None else (good + bad) / 2


def blame_share(given: np.ndarray, error: int) -> float:
    """Steps that tie for the lowest advantage share the blame."""
    lowest = given == given.min()
    return float(lowest[error] / lowest.sum())


def _mean(values: np.ndarray, weights: np.ndarray) -> float | None:
    return float(values @ weights / weights.sum()) if weights.sum() else None


def _correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float | None:
    if any(len(np.unique(side[weights > 0])) < 2 for side in (first, second)):
        return None
    (variance, covariance), (_, other_variance) = np.cov(first, second, fweights=weights)
    return float(covariance / np.sqrt(variance * other_variance))


def _figure(statistic: Callable[[np.ndarray], float | None], problems: np.ndarray) -> Figure | None:
    value = statistic(np.ones(len(problems), dtype=int))
    return None if value is None else Figure(value=value, interval=cluster_interval(statistic, problems.tolist()))


def _calibration(groups: Sequence[Credited], deserts: Sequence[Sequence[Deserts]]) -> dict[str, list[dict[str, float]]]:
    pairs: dict[str, list[tuple[float, bool]]] = {}
    for credited, own in zip(groups, deserts, strict=True):
        for name, results in credited.scored.results.items():
            for verdict, due in zip(results, own, strict=True):
                if isinstance(verdict, Verdict):
                    known = zip(verdict.scores, due.right, strict=True)
                    pairs.setdefault(name, []).extend((p, y) for p, y in known if p is not None and y is not None)
    return {name: Forecasts(own).reliability() for name, own in pairs.items() if own}
