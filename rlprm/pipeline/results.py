"""Held-out accuracy before and after RL."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerCallback

from rlprm.metrics.intervals import wilson_interval
from rlprm.runs.folder import PREDICTIONS, RunFolder
from rlprm.runs.stopwatch import Stopwatch
from rlprm.trainers.rl.evaluation import summarise_predictions
from rlprm.trainers.rl.grpo import GRPOTrainer
from rlprm.types import Problem

PHASES = ("before", "after")


class HeldOut(TrainerCallback):
    """Answers the evaluation sets as training begins and ends: only then is the policy on its devices."""

    def __init__(
        self,
        trainer: GRPOTrainer,
        sets: Mapping[str, Sequence[Problem]],
        folder: RunFolder,
        before: bool,
        stopwatch: Stopwatch,
    ) -> None:
        self._trainer, self._sets, self._folder, self._before = trainer, sets, folder, before
        self._stopwatch = stopwatch

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._before and state.global_step == 0:  # a resumed run has these answers in its folder
            self._answer("before", state)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._answer("after", state)

    def _answer(self, phase: str, state: Any) -> None:
        with self._stopwatch.phase("evaluation"):
            for name, problems in self._sets.items():
                answers = self._trainer.answer(problems)
                if state.is_world_process_zero:
                    head = {"update": state.global_step, "phase": phase, "set": name}
                    self._folder.append(PREDICTIONS, (head | answer for answer in answers))


def held_out_results(folder: RunFolder, sets: Mapping[str, Sequence[Problem]]) -> dict[str, dict[str, Any]]:
    """For each set, its size and the accuracy, interval and parsable share of each phase."""
    rows = list(folder.read(PREDICTIONS))
    results: dict[str, dict[str, Any]] = {}
    for name, problems in sets.items():
        results[name] = {"eval_size": len(problems)}
        for phase in PHASES:
            answers = [row for row in rows if (row["set"], row["phase"]) == (name, phase)]
            figures: dict[str, Any] = {"accuracy": None}
            if answers:
                figures = {
                    **summarise_predictions(answers),
                    "interval": wilson_interval([row["correct"] for row in answers]),
                }
            results[name] |= {f"{key}_{phase}": value for key, value in figures.items()}
    return results


def describe_results(results: Mapping[str, Mapping[str, Any]], manner: str) -> list[str]:
    lines = []
    for name, figures in results.items():
        lines.append(f"Held-out accuracy on {name}: {figures['eval_size']} problems, {manner}, 95% intervals")
        for phase in (phase for phase in PHASES if f"interval_{phase}" in figures):
            low, high = figures[f"interval_{phase}"]
            accuracy, parsable = figures[f"accuracy_{phase}"], figures[f"parsable_{phase}"]
            lines.append(f"  {phase + ' RL':9} {accuracy:6.1%}  ({low:.1%} to {high:.1%}; {parsable:.1%} parsable)")
            if f"f1_{phase}" in figures:
                lines[-1] += f"  exact match {figures[f'exact_match_{phase}']:.1%}, F1 {figures[f'f1_{phase}']:.1%}"
    return lines
