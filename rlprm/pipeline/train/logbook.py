"""What GRPO, PPO and RLAG runs share: the folder, resuming, logs, held-out answers, cards and the summary."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import pairwise, product
from pathlib import Path
from time import perf_counter
from typing import Any

from accelerate import PartialState

from rlprm.config.recipe import Recipe, algorithm, trackers
from rlprm.errors import UserError
from rlprm.metrics.estimates import wilson_interval
from rlprm.pipeline.loading import LoadedRecipe
from rlprm.pipeline.train.provenance import origins, problem_digests
from rlprm.runs.folder import PREDICTIONS, PRM_CHECK, RunFolder, shareable, write_card
from rlprm.runs.ranks import on_main
from rlprm.runs.storage import write_text
from rlprm.runs.tracking import Tracker, start_wandb
from rlprm.trainers.rl.evaluation import summarise_predictions
from rlprm.types import Passage, Problem

_PHASES = ("before", "after")
_KEPT_AS = "Handover"
_LIBRARIES = ("rlprm", "torch", "trl", "transformers", "accelerate", "peft")
_NO_RESULTS = {"accuracy_before": None, "accuracy_after": None, "eval_size": 0}
_USAGE = """from transformers import pipeline

policy = pipeline("text-generation", FOLDER)"""
LIMITS = (
    "It was rewarded as listed above, and nothing else about it has been checked. Right answers may come by wrong "
    "steps. Accuracy was measured with the system prompt above, and with any tools."
)


class Stopwatch:
    """It goes on from an `earlier` reading. A phase within another takes its time out of that one's."""

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        self._seconds = defaultdict[str, float](float, earlier.get("seconds_by_phase", {}))
        self._phase, self._since = "other", perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._phase
        self._turn_to(name)
        yield
        self._turn_to(outer)

    def read(self) -> dict[str, Any]:
        """As summary.json has it."""
        self._turn_to(self._phase)
        return {"seconds": sum(self._seconds.values()), "seconds_by_phase": dict(self._seconds)}

    def _turn_to(self, phase: str) -> None:
        now = perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now


class Logbook(ExitStack):
    """Every rank has one, and only the first writes. Leaving it closes W&B and unlocks the folder."""

    def __init__(self, job: LoadedRecipe, knowledge: Sequence[Passage] = ()) -> None:
        super().__init__()
        self._job, self._digests = job, problem_digests(job.data, knowledge)
        self._origins: dict[str, Any] = {}
        self.is_main = PartialState().is_main_process

    def open(self, may_change: Sequence[str]) -> tuple[str | None, int]:
        """Returns the checkpoint to go on from, and its update. A resumed run's recipe `may_change` in these keys."""
        self.folder = on_main(lambda: self.enter_context(self._job.open_folder(may_change)))
        if not self._job.resumes:
            self.stopwatch = Stopwatch({})
            return None, 0
        checkpoint, update = on_main(self.folder.last_checkpoint)
        self.stopwatch = Stopwatch(on_main(lambda: self._take_over(checkpoint)))
        self.folder.resume(self._job.recipe.to_yaml(), update)
        return str(checkpoint), update

    def start_tracking(self) -> Tracker:
        """For the first rank, once nothing is left that could keep the run from starting."""
        recipe, self._wandb = self._job.recipe, None
        self._origins = self._origins or origins(recipe, self._job.data)
        if "wandb" in trackers(recipe):
            name, config = recipe.trainer.get("run_name") or self.folder.path.name, recipe.model_dump(mode="json")
            self._wandb = self.enter_context(start_wandb(self.folder, recipe.wandb, name, config))
        return Tracker(self.folder, self._wandb)

    def handover(self) -> dict[str, Any]:
        """For `stateful_callbacks` in a checkpoint's trainer_state.json: its data, and the time that it took."""
        return {_KEPT_AS: {"digests": self._digests, "origins": self._origins, **self.stopwatch.read()}}

    def _take_over(self, checkpoint: Path) -> dict[str, Any]:
        """Refuses a checkpoint that was made with other data."""
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
        earlier = state.get("stateful_callbacks", {}).get(_KEPT_AS, {})
        if changed := [key for key, digest in earlier.get("digests", {}).items() if self._digests.get(key) != digest]:
            raise UserError(
                f"The contents or the order of `{changed[0]}` have changed since {checkpoint} was saved. "
                "Restore its files, or start a new run, without --resume."
            )
        self._origins = earlier.get("origins", {})
        return earlier or _logged_seconds(state.get("log_history", []))

    def evaluate(self, phase: str, update: int, answer: Callable[[list[Problem]], list[Any]]) -> None:
        """Every rank must call it. A resumed run has the answers from before in its folder."""
        if phase == "before" and (update or not self._job.recipe.data.eval_before):
            return
        with self.stopwatch.phase("evaluation"):
            for name, problems in self._job.data.eval.items():
                rows = [{"update": update, "phase": phase, "set": name} | row for row in answer(problems)]
                if self.is_main:
                    self.folder.append(PREDICTIONS, rows)

    def record_prm_checks(self, checks: Mapping[str, Any]) -> None:
        if self.is_main:
            write_text(self.folder.path / PRM_CHECK, json.dumps(checks, indent=2) + "\n")

    def conclude(self, facts: Mapping[str, Any], manner: str = "greedy") -> str:
        """Writes the cards and the summary, which marks the run as finished. Returns the report for the terminal."""
        results = held_out_results(self.folder, self._job.data.eval)
        summary = {**next(iter(results.values()), _NO_RESULTS), "eval_sets": results, **facts, **self.stopwatch.read()}
        summary |= self._origins | {"data_digests": self._digests}
        summary["versions"] = {name: version(name) for name in _LIBRARIES}
        _write_cards(self.folder.path, self._job.recipe, summary)
        self.folder.write_summary(summary)
        lines = [*_describe_results(results, manner), facts.get("stalled"), f"Results: {self.folder.path}"]
        if (run := self._wandb) is not None and not run.disabled:
            run.summary.update(summary)
            lines.append(
                f"W&B: offline; upload with `wandb sync {Path(run.dir).parent}`" if run.offline else f"W&B: {run.url}"
            )
        return "\n".join(filter(None, lines))


def held_out_results(folder: RunFolder, sets: Mapping[str, Sequence[Problem]]) -> dict[str, dict[str, Any]]:
    """For each set, its size and the accuracy, interval and parsable share of each phase."""
    rows = list(folder.read(PREDICTIONS))
    results: dict[str, dict[str, Any]] = {name: {"eval_size": len(problems)} for name, problems in sets.items()}
    for name, phase in product(sets, _PHASES):
        metrics: dict[str, Any] = {"accuracy": None}
        answers = [row for row in rows if (row["set"], row["phase"]) == (name, phase)]
        if graded := [row["correct"] for row in answers if "correct" in row]:
            metrics = {**summarise_predictions(answers), "interval": wilson_interval(graded)}
        results[name] |= {f"{key}_{phase}": value for key, value in metrics.items()}
    return results


def _describe_results(results: Mapping[str, Mapping[str, Any]], manner: str) -> list[str]:
    lines = []
    for name, metrics in results.items():
        lines.append(f"Held-out accuracy on {name}: {metrics['eval_size']} problems, {manner}, 95% intervals")
        for phase in (phase for phase in _PHASES if f"interval_{phase}" in metrics):
            low, high = metrics[f"interval_{phase}"]
            accuracy, parsable = metrics[f"accuracy_{phase}"], metrics[f"parsable_{phase}"]
            lines.append(f"  {phase + ' RL':9} {accuracy:6.1%}  ({low:.1%} to {high:.1%}; {parsable:.1%} parsable)")
            if ungraded := metrics.get(f"ungraded_{phase}"):
                lines[-1] += f"  without {ungraded} that could not be graded"
            if f"f1_{phase}" in metrics:
                lines[-1] += f"  exact match {metrics[f'exact_match_{phase}']:.1%}, F1 {metrics[f'f1_{phase}']:.1%}"
    return lines


def _write_cards(run: Path, recipe: Recipe, summary: Mapping[str, Any]) -> None:
    """For final/, and for best/ if there is one."""
    method = "RLAG" if recipe.rlag else algorithm(recipe).upper()
    for name in ["final", *["best"] * bool(summary.get("best"))]:
        facts = card_facts(recipe, summary, name)
        write_card(run / name, f"A policy trained by {method}", recipe.model, facts, _USAGE, LIMITS)


def card_facts(recipe: Recipe, summary: Mapping[str, Any], weights: str) -> dict[str, object]:
    """`weights` is the name of the run's folder that the card is for."""
    warm = recipe.warm_start
    kind = warm and warm.sampled and f"solutions by {shareable(warm.sampled.teacher or recipe.model)}"
    facts: dict[str, object] = {
        "Training data": ", ".join(shareable(each.source) for each in recipe.data.train),
        "Warm start": warm and f"on up to {warm.examples} {kind or 'gold solutions'}",
        "Rewards": not recipe.rlag and ", ".join(f"{each.name} (weight {each.weight:g})" for each in recipe.rewards),
        "Tools": "yes; see the run's recipe.yaml" if recipe.tools or recipe.environment else None,
        "System prompt": summary.get("system_prompt", recipe.system_prompt),
        "Seed": str(recipe.seed),
    }
    if weights == "final" and summary:
        graded = {name: own for name, own in summary["eval_sets"].items() if "interval_after" in own}
        accuracies = "; ".join(f"{name}, {_accuracy(metrics)}" for name, metrics in graded.items())
        return facts | {"Updates": summary["updates"], "Held-out accuracy, greedy": accuracies}
    if weights == "best" and (best := summary.get("best")):
        is_graded, caveat = "validation_accuracy" in best, "which is optimistic, since it was chosen for this"
        figure = f"{best['validation_accuracy']:.1%}" if is_graded else f"{best['validation_reward']:.3f}"
        return facts | {
            "Updates": best["update"],
            f"Validation {'accuracy' if is_graded else 'reward'}": f"{figure}, {caveat}",
        }
    return facts | {"Weights": weights}


def _accuracy(metrics: Mapping[str, Any]) -> str:
    low, high = metrics["interval_after"]
    before = "" if metrics["accuracy_before"] is None else f", from {metrics['accuracy_before']:.1%}"
    return f"{metrics['accuracy_after']:.1%} of {metrics['eval_size']} (95% interval {low:.1%} to {high:.1%}){before}"


def _logged_seconds(history: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For a checkpoint that hands nothing over. A row's `step_time` is the mean since the row before."""
    rows = [{"step": 0}, *(row for row in history if "step_time" in row)]
    seconds = sum(row["step_time"] * (row["step"] - last["step"]) for last, row in pairwise(rows))
    return {"seconds_by_phase": {"rl": seconds}} if seconds else {}
