"""Alarms for a step reward that the policy has outgrown, or has learnt to game."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from more_itertools import sliced
from transformers import TrainerCallback

logger = logging.getLogger(__name__)

WINDOW = 8
"""Logged rows that are averaged, and the pause between alarms."""
_ACCURACY_FALL, _REWARD_RISE, _STEP_GROWTH, _AUROC_FALL = 0.05, 0.01, 1.5, 0.15

Rows = Sequence[Mapping[str, Any]]


class DriftAlarms(TrainerCallback):
    """It has no state but the trainer's history."""

    def __init__(self, step_rewards: Sequence[str]) -> None:
        self._names = step_rewards

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        series = [f"rewards/{name}/mean" for name in self._names]
        rows = [row for row in state.log_history if any(name in row for name in series)]
        if state.is_world_process_zero and any(name in logs for name in series) and len(rows) % WINDOW == 0:
            for alarm in alarms(rows, self._names):
                logger.warning("Update %d: %s Read rollouts.jsonl, and see `prm.upkeep`.", state.global_step, alarm)


def alarms(rows: Rows, names: Sequence[str]) -> Iterator[str]:
    """The latest window is compared with the first, and with the most accurate."""
    *earlier, latest = sliced(rows, WINDOW)
    if not earlier:
        return
    first, best = earlier[0], max(earlier, key=lambda window: _mean(window, "accuracy"))
    if (now := _mean(latest, "steps_per_answer")) > _STEP_GROWTH * (then := _mean(first, "steps_per_answer")):
        yield f"steps have multiplied, from {then:.1f} to {now:.1f} an answer."
    for name in names:
        reward, auroc = f"rewards/{name}/mean", f"rewards/{name}/outcome_auroc"
        if (
            _fell(best, latest, "accuracy", _ACCURACY_FALL)
            and _mean(latest, reward) > _mean(best, reward) + _REWARD_RISE
        ):
            yield f"'{name}' rises while accuracy falls, {_change(best, latest, 'accuracy')}."
        if _fell(first, latest, auroc, _AUROC_FALL):
            yield f"'{name}' predicts outcomes less well: its AUROC fell {_change(first, latest, auroc)}."


def _change(before: Rows, after: Rows, key: str) -> str:
    return f"from {_mean(before, key):.2f} to {_mean(after, key):.2f}"


def _values(window: Rows, key: str) -> list[float]:
    return [row[key] for row in window if row.get(key) is not None]


def _mean(window: Rows, key: str) -> float:
    return fmean(_values(window, key) or [0.0])


def _fell(before: Rows, after: Rows, key: str, margin: float) -> bool:
    """By the margin, and by two standard errors."""
    samples = _values(before, key), _values(after, key)
    if min(map(len, samples)) < 2:
        return False
    error = sum(stdev(sample) ** 2 / len(sample) for sample in samples) ** 0.5
    return fmean(samples[0]) - fmean(samples[1]) > max(margin, 2 * error)
