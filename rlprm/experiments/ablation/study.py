"""All that `rlprm ablate` does: the checks, the audit, the runs and the report; or else a pilot."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import wandb
from filelock import FileLock, Timeout

from rlprm.config.recipe import Recipe, trackers
from rlprm.config.rewards import PrmSpec, RewardSpec
from rlprm.errors import RunError, UserError, suggest
from rlprm.experiments.ablation.design import Design, Overrides, Run
from rlprm.experiments.ablation.results import RESULTS, Analysis, Outline, ResultsFile, RunResult, to_bits
from rlprm.experiments.ablation.runner import Launcher, Runner, last_error, set_aside
from rlprm.experiments.findings import AUDIT
from rlprm.experiments.report.ablation import ablation_report
from rlprm.experiments.report.document import Document, as_text, write_report
from rlprm.labelling.labeller import LabelSettings
from rlprm.pipeline.train.rl import Job
from rlprm.runs.folder import RunFolder
from rlprm.runs.machine import on_stop_signals
from rlprm.runs.storage import seconds_spent, write_text
from rlprm.runs.tracking import start_wandb
from rlprm.trainers.callbacks.stopping import Budget
from rlprm.types import Problem

logger = logging.getLogger(__name__)

_AUDITED = "design.json"
_MOST_SLICES = 20
_PILOT_UPDATES, _PILOT_PROBLEMS = 2, 32


class Study:
    """A design whose arms have been checked. If `arms` names some, only those are run, and no audit."""

    def __init__(self, design: Design, results: Path | None = None, arms: Sequence[str] = ()) -> None:
        if results and results.suffix != ".csv":
            raise UserError(f"--results {results} must end in .csv.")
        for arm in set(arms) - set(design.arms):
            raise UserError(f"There is no arm '{arm}'. {suggest(arm, design.arms)}")
        self.design, self.arms, self.jobs = design, arms, design.check()
        self.outline = _outline(design, self.jobs[design.baseline])
        # The folder has no date in its name, so that the same command goes on with the same study.
        self.folder = Path(str(design.base.get("output_dir") or Path("runs", design.name))).expanduser().resolve()
        self.results = ResultsFile(results or self.folder / RESULTS)

    def describe(self) -> str:
        (unit, amount), outline = self.outline.budget, self.outline
        finished = [row.arm for row in self.results.rows() if row.status == "finished"]
        runs = f"{outline.run_count} runs of {amount:,.0f} {unit} each"
        lines = [f"{runs}, evaluated on {outline.problems} problems, in {self.folder}"]
        for arm, job in self.jobs.items():
            seeds, rewards = outline.seeds[arm], " + ".join(spec.name for spec in job.recipe.rewards)
            lines.append(
                f"  {arm}: {rewards}{', in trees' * bool(job.recipe.tree)}; seeds {', '.join(map(str, seeds))}; "
                f"{len(self.design.own_trials(arm))} tuning trials; {finished.count(arm)} finished"
            )
        return "\n".join(lines)

    def run(self, launcher: Launcher) -> str:
        """Returns the finding, for the terminal."""
        runner = Runner(self.design, self.folder, self.results, launcher, self.outline)
        if self.needs_audit():
            self._audit(launcher)
        runner.run_all(self.arms)
        with FileLock(self.folder / ".report.lock"):
            analysis, document = Analysis.of(self.results), ablation_report(self.results)
            page = write_report(document, self.folder / "report")
            if len(analysis.rows) == self.outline.run_count:
                self._to_wandb(document)
        text = f"{as_text(document)}\nReport: {page}"
        if failed := [row for row in analysis.failed if not self.arms or row.arm in self.arms]:
            raise RunError(f"{len(failed)} run(s) failed; the same command tries them again.\n{text}")
        return text

    def run_pilot(self, launcher: Launcher) -> str:
        """Runs each arm briefly, and returns the whole study's projected cost."""
        design, folder = _PilotDesign(self.design.source, self.design.flags), self.folder / "pilot"
        runner = Runner(design, folder, ResultsFile(folder / RESULTS), launcher, self.outline)
        runner.run_all(self.arms)
        return _projection(self, folder, [row for row in runner.results.rows() if row.arm in self.jobs])

    def needs_audit(self) -> bool:
        """Not if this very design has had one."""
        if self.arms or self.design.base.get("audit") is None:
            return False
        stamp = self.results.audit / _AUDITED
        return not stamp.exists() or stamp.read_text(encoding="utf-8") != self._audit_stamp()

    def _audit_stamp(self) -> str:
        return json.dumps([self.design.base["audit"], *map(self.design.digest, self.design.arms)], sort_keys=True)

    def _audit(self, launcher: Launcher) -> None:
        """One worker makes it, with the PRMs, while any others go on to runs. If it fails, the study goes on."""
        folder = self.results.audit.resolve()
        with suppress(Timeout), FileLock(self.folder / ".audit.lock", timeout=0), on_stop_signals(launcher.stop):
            if not self.needs_audit():  # another worker has just made it
                return
            set_aside(folder)
            overrides = self.design.flags | {"output_dir": str(folder)}
            flags = [f"--{key}={json.dumps(value)}" for key, value in overrides.items()]
            logger.info("The audit starts; its log is %s", log := self.folder / "audit.log")
            if launcher.run(["audit", self.design.source, *flags], launcher.slots[0], log, launched=False):
                logger.warning("The audit did not finish: %s", last_error(log))
            elif (folder / AUDIT).exists():
                write_text(folder / _AUDITED, self._audit_stamp())

    def _to_wandb(self, document: Document) -> None:
        recipe = self.jobs[self.design.baseline].recipe
        if "wandb" in trackers(recipe):
            settings = recipe.wandb.model_copy(update={"group": recipe.wandb.group or self.design.name})
            with start_wandb(RunFolder(self.folder), settings, "summary", self.outline.model_dump()) as run:
                for table in document.tables:
                    header, rows = table.flat()
                    run.log({table.name: wandb.Table(columns=header, data=rows, allow_mixed_types=True)})


def _outline(design: Design, job: Job) -> Outline:
    problems = [problem for own in job.data.eval.values() for problem in own]
    assert job.recipe.budget is not None
    asked = [(problem.query.asked, problem.query.context, problem.reference.answer) for problem in problems]
    return Outline(
        name=design.name,
        model=str(design.base["model"]),
        seeds={arm: seeds for arm, (seeds, _) in design.arms.items()},
        baseline=design.baseline,
        primary=design.settings.primary,
        target=design.settings.target,
        budget=job.recipe.budget.limit,
        problems=len(problems),
        problems_digest=sha256(ascii(asked).encode()).hexdigest()[:12],
        slices={name: to_bits(flags) for name, flags in _slices(job.data.eval, design.settings.slices).items()},
    )


def _slices(sets: Mapping[str, Sequence[Problem]], columns: Sequence[str]) -> dict[str, list[bool]]:
    members = [(name, problem) for name, problems in sets.items() for problem in problems]
    slices = {name: [own == name for own, _ in members] for name in sets if len(sets) > 1}
    known = {column for _, problem in members for column in problem.columns}
    for column in columns:
        if column not in known:
            raise UserError(f"ablation.slices: no evaluation problem has a column '{column}'. {suggest(column, known)}")
        values = [str(problem.columns.get(column)) for _, problem in members]
        if len(set(values)) > _MOST_SLICES:
            raise UserError(f"ablation.slices: '{column}' has over {_MOST_SLICES} values. Choose a coarser column.")
        slices |= {f"{column} {value}": [own == value for own in values] for value in sorted(set(values))}
    return slices


class _PilotDesign(Design):
    ignored = ("wandb", "budget")

    def trials(self, arm: str) -> list[Run]:
        return []

    def schedule(self) -> Iterator[Run]:
        return (Run(arm, self.arms[self.baseline][0][0]) for arm in self.arms)

    def recipe(self, run: Run, tuned: Overrides) -> Recipe:
        recipe = super().recipe(run, tuned)
        evaluation = [each.model_copy(update={"size": _few(each.size)}) for each in (recipe.data.eval or [])[:1]]
        changes = {
            "budget": Budget(updates=_PILOT_UPDATES, validations=1),
            "data": recipe.data.model_copy(update={"eval": evaluation, "eval_before": False}),
            "rewards": list(map(_cut, recipe.rewards)),
            "trainer": recipe.trainer | {"eval_on_start": False, "report_to": "none", "save_strategy": "no"},
        }
        return recipe.model_copy(update=changes)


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
    trials = len(design.own_trials(row.arm)) * (share * training + validation * answering)
    checking = devices * summary["seconds_by_phase"].get("prm_check", 0)
    return len(design.arms[row.arm][0]) * (training + checking + answers * answering) + trials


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
        return min(prm.labels.problems, available)
    return 1 if prm.labels else prm.training.traces


def _cut(spec: RewardSpec) -> RewardSpec:
    if spec.prm:
        return spec.model_copy(update={"prm": _cut_prm(spec.prm)})
    hands_over = str(spec.use).endswith(":ExpertStepReward") and spec.options.get("rounds")
    return spec.model_copy(update={"options": spec.options | {"rounds": 1}}) if hands_over else spec


def _cut_prm(prm: PrmSpec) -> PrmSpec:
    if isinstance(labels := prm.labels, LabelSettings):
        return prm.model_copy(update={"labels": labels.model_copy(update={"problems": _few(labels.problems)})})
    training = prm.training.model_copy(update={"traces": min(prm.training.traces, 4 * _PILOT_PROBLEMS)})
    return prm if labels else prm.model_copy(update={"training": training})


def _few(problems: int | None) -> int:
    return min(problems or _PILOT_PROBLEMS, _PILOT_PROBLEMS)
