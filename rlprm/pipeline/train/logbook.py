"""What a training run records, in its folder and in W&B."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from transformers import TrainerCallback

from rlprm.config.recipe import Recipe
from rlprm.config.trainer import algorithm, trackers
from rlprm.metrics.estimates import wilson_interval
from rlprm.runs.cards import shareable, write_card
from rlprm.runs.folder import PREDICTIONS, RunFolder
from rlprm.runs.timing import Stopwatch
from rlprm.runs.tracking import Tracker, start_wandb
from rlprm.trainers.rl.evaluation import summarise_predictions
from rlprm.trainers.rl.grpo import GRPOTrainer
from rlprm.types import Problem

_LIBRARIES = ("rlprm", "torch", "trl", "transformers", "accelerate", "peft")
_NO_RESULTS = {"accuracy_before": None, "accuracy_after": None, "eval_size": 0}


@dataclass(frozen=True)
class Logbook:
    """For the main process alone."""

    recipe: Recipe
    folder: RunFolder
    tracker: Tracker
    wandb_run: Any

    @classmethod
    @contextmanager
    def open(cls, recipe: Recipe, folder: RunFolder) -> Iterator[Self]:
        with ExitStack() as cleanup:
            wandb_run = None
            if "wandb" in trackers(recipe):
                name, config = recipe.trainer.get("run_name") or folder.path.name, recipe.model_dump(mode="json")
                wandb_run = cleanup.enter_context(start_wandb(folder, recipe.wandb, name, config))
            yield cls(recipe, folder, Tracker(folder, wandb_run), wandb_run)

    def conclude(
        self, results: Mapping[str, Mapping[str, Any]], facts: Mapping[str, Any], manner: str = "greedy"
    ) -> str:
        """Writes the cards and the summary, which marks the run as finished. Returns the report for the terminal."""
        first = next(iter(results.values()), _NO_RESULTS)
        summary = {**first, "eval_sets": results, **facts, "versions": {name: version(name) for name in _LIBRARIES}}
        write_policy_cards(self.folder.path, self.recipe, summary)
        self.folder.write_summary(summary)
        if self.wandb_run is not None:
            self.wandb_run.summary.update(summary)
        lines = [*describe_results(results, manner), facts.get("stalled"), f"Results: {self.folder.path}"]
        return "\n".join([*filter(None, lines), *self._wandb_line()])

    def _wandb_line(self) -> list[str]:
        if (run := self.wandb_run) is None or run.disabled:
            return []
        return [f"W&B: offline; upload with `wandb sync {Path(run.dir).parent}`" if run.offline else f"W&B: {run.url}"]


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


_USAGE = """from transformers import pipeline

policy = pipeline("text-generation", FOLDER)"""
_LIMITS = (
    "It was rewarded as listed above, and nothing else about it has been checked. Right answers may come by wrong "
    "steps. Accuracy was measured with the system prompt above, and with any tools."
)


def write_policy_cards(run: Path, recipe: Recipe, summary: Mapping[str, Any]) -> None:
    """For final/, and for best/ if there is one."""
    method = "RLAG" if recipe.rlag else algorithm(recipe).upper()
    facts = {
        "Training data": ", ".join(shareable(each.source) for each in recipe.data.train),
        "Warm start": recipe.warm_start and f"on up to {recipe.warm_start.examples} gold solutions",
        "Rewards": not recipe.rlag and ", ".join(f"{each.name} (weight {each.weight:g})" for each in recipe.rewards),
        "Tools": "yes; see the run's recipe.yaml" if recipe.tools else None,
        "System prompt": recipe.system_prompt,
        "Seed": str(recipe.seed),
    }
    accuracies = "; ".join(f"{name}, {_accuracy(figures)}" for name, figures in summary["eval_sets"].items())
    own = {"final": {"Updates": summary["updates"], "Held-out accuracy, greedy": accuracies}}
    if best := summary.get("best"):
        chosen = f"{best['validation_accuracy']:.1%}, which is optimistic, since it was chosen for this"
        own["best"] = {"Updates": best["update"], "Validation accuracy": chosen}
    for name, results in own.items():
        write_card(run / name, f"A policy trained by {method}", recipe.model, facts | results, _USAGE, _LIMITS)


def _accuracy(figures: Mapping[str, Any]) -> str:
    low, high = figures["interval_after"]
    before = "" if figures["accuracy_before"] is None else f", from {figures['accuracy_before']:.1%}"
    return f"{figures['accuracy_after']:.1%} of {figures['eval_size']} (95% interval {low:.1%} to {high:.1%}){before}"
