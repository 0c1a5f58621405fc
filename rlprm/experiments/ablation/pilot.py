"""A short run of each arm, from which the whole study's cost is projected."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlprm.config.recipe import Recipe
from rlprm.config.rewards import PrmSpec, RewardSpec
from rlprm.experiments.ablation.design import Design, Overrides, Run
from rlprm.experiments.ablation.results import RESULTS, ResultsFile, RunResult
from rlprm.experiments.ablation.runner import Launcher, Runner
from rlprm.experiments.ablation.study import Study
from rlprm.labelling.labeller import LabelSettings
from rlprm.runs.cache import seconds_spent
from rlprm.runs.folder import RunFolder
from rlprm.trainers.callbacks.budget import Budget

_UPDATES, _PROBLEMS = 2, 32


class _PilotDesign(Design):
    ignored = ("wandb", "budget")

    def trials(self, arm: str) -> list[Run]:
        return []

    def schedule(self) -> Iterator[Run]:
        return (Run(arm, self.arms[self.baseline][0][0]) for arm in self.arms)

    def recipe(self, run: Run, tuned: Overrides) -> Recipe:
        recipe = super().recipe(run, tuned)
        firsts = (recipe.data.eval or [])[:1]
        evaluation = [each.model_copy(update={"size": min(each.size or _PROBLEMS, _PROBLEMS)}) for each in firsts]
        changes = {
            "budget": Budget(updates=_UPDATES, validations=1),
            "data": recipe.data.model_copy(update={"eval": evaluation, "eval_before": False}),
            "rewards": list(map(_cut, recipe.rewards)),
            "trainer": recipe.trainer | {"eval_on_start": False, "report_to": "none", "save_strategy": "no"},
        }
        return recipe.model_copy(update=changes)


def run_pilot(study: Study, launcher: Launcher) -> str:
    """Returns the projection, for the terminal."""
    design, folder = _PilotDesign(study.design.source, study.design.flags), study.folder / "pilot"
    runner = Runner(design, folder, ResultsFile(folder / RESULTS), launcher)
    runner.open(study.outline)
    runner.run_all(study.arms)
    return _projection(study, folder, [row for row in runner.results.rows() if row.arm in study.jobs])


def _projection(study: Study, folder: Path, rows: list[RunResult]) -> str:
    lines, total, paid = [], 0.0, set[str]()
    for row in rows:
        if row.status == "failed":
            lines.append(f"  {row.arm}: failed, and is not counted. {row.error}")
            continue
        summary = RunFolder(folder / "runs" / Run(row.arm, row.seed).name).summary()
        to_hours = summary["world_size"] / 3600
        if not paid:
            seeds = {run.seed for run in study.design.schedule()}
            total = len(seeds) * sum(seconds_spent(summary["starting_policy"]).values()) * to_hours
            lines.append(f"  warm starts: {total:.2f}")
        runs = _running_seconds(study, row, summary) / 3600
        prms = 0 if row.prms in paid else _prm_seconds(study, row.arm, summary) * to_hours
        paid.add(row.prms)
        total += runs + prms
        lines.append(f"  {row.arm}: {runs:.2f} for its runs and trials, {prms:.2f} for its PRMs")
    hardware = ", ".join({row.hardware for row in rows if row.hardware})
    heading = f"Projected device-hours on {hardware or 'no machine'}: {total:.2f}"
    return "\n".join([heading, *lines, "This is rough: it scales up a few updates, and leaves out the audit."])


def _running_seconds(study: Study, row: RunResult, summary: dict[str, Any]) -> float:
    design, job = study.design, study.jobs[row.arm]
    assert job.recipe.budget is not None
    (unit, amount), devices = job.recipe.budget.limit, summary["world_size"]
    spent = {"tokens": row.sampled_tokens, "updates": row.updates, "seconds": row.training_seconds / devices}[unit]
    training = row.training_seconds * amount / spent
    answering = devices * summary["seconds_by_phase"]["evaluation"] / summary["eval_size"]
    measures_start, validation = row.arm == design.baseline, len(job.data.validation)
    answers = (1 + measures_start) * study.outline.problems
    answers += (job.recipe.budget.validations + measures_start) * validation
    share = design.settings.tuning.share if design.settings.tuning else 0
    trials = len(design.trials(row.arm)) * (share * training + validation * answering)
    return len(design.arms[row.arm][0]) * (training + answers * answering) + trials


def _prm_seconds(study: Study, arm: str, summary: dict[str, Any]) -> float:
    job, total = study.jobs[arm], 0.0
    seeds = {run.seed for run in study.design.schedule() if run.arm == arm}
    for spec in job.recipe.rewards:
        if (prm := spec.prm) and not prm.is_ready_made:
            available = len(prm.problems_to_label(job.recipe.data, job.data.train))
            scale = _size(prm, available) / _size(_cut_prm(prm), available)
            for_each_seed = job.recipe.warm_start and prm.follows_warm_start
            total += sum(summary["prm_seconds"][spec.name].values()) * scale * (len(seeds) if for_each_seed else 1)
    return total


def _size(prm: PrmSpec, available: int) -> int:
    """A file of labels is taken whole."""
    if isinstance(prm.labels, LabelSettings):
        return min(prm.labels.problems or available, available)
    return 1 if prm.labels else prm.training.traces


def _cut(spec: RewardSpec) -> RewardSpec:
    if spec.prm:
        return spec.model_copy(update={"prm": _cut_prm(spec.prm)})
    hands_over = str(spec.use).endswith(":ExpertStepReward") and spec.options.get("rounds")
    return spec.model_copy(update={"options": spec.options | {"rounds": 1}}) if hands_over else spec


def _cut_prm(prm: PrmSpec) -> PrmSpec:
    if isinstance(labels := prm.labels, LabelSettings):
        fewer = labels.model_copy(update={"problems": min(labels.problems or _PROBLEMS, _PROBLEMS)})
        return prm.model_copy(update={"labels": fewer})
    training = prm.training.model_copy(update={"traces": min(prm.training.traces, 4 * _PROBLEMS)})
    return prm if labels else prm.model_copy(update={"training": training})
