"""Seconds from several kinds of hardware, on one scale. A study that goes on elsewhere would otherwise show the arms
that ran on the slower machine as the dearer ones."""

from collections import Counter
from collections.abc import Sequence
from statistics import geometric_mean

from rlprm.experiments.ablation.results import RunResult

_COSTS = ("training_seconds", "scoring_seconds", "labelling_seconds", "prm_seconds")


def exchange_rates(rows: Sequence[RunResult]) -> dict[str, float]:
    """What a second on each kind is worth on the first, which ran the most.

    The rates come from arms that ran on two kinds. A kind that no arm links to the others has none.
    """
    paces = [
        (row.arm, row.hardware, row.training_seconds / row.sampled_tokens)
        for row in rows
        if row.training_seconds and row.sampled_tokens
    ]
    rates = {kind: 1.0 for kind, _ in Counter(kind for _, kind, _ in paces).most_common(1)}
    while links := [
        (kind, rates[known] * known_pace / pace)
        for arm, kind, pace in paces
        for known_arm, known, known_pace in paces
        if arm == known_arm and known in rates and kind not in rates
    ]:
        rates |= {kind: geometric_mean(rate for own, rate in links if own == kind) for kind in dict(links)}
    return rates


def converted(row: RunResult, rate: float) -> RunResult:
    curve = [(tokens, rate * seconds, accuracy) for tokens, seconds, accuracy in row.curve]
    return row.model_copy(update={"curve": curve, **{cost: rate * getattr(row, cost) for cost in _COSTS}})
