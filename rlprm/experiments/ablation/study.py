"""All that `rlprm ablate` does, in order: the checks; the audit, which also makes the PRMs; the runs; the report."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout

from rlprm.config.trainer import trackers
from rlprm.errors import RunError, UserError, suggest
from rlprm.experiments.ablation.analysis import Analysis
from rlprm.experiments.ablation.design import Design
from rlprm.experiments.ablation.results import RESULTS, Outline, ResultsFile, to_bits
from rlprm.experiments.ablation.runner import Launcher, Runner, last_error, set_aside
from rlprm.experiments.findings import AUDIT
from rlprm.experiments.report.ablation import ablation_report
from rlprm.experiments.report.document import Document, as_text, write_report
from rlprm.pipeline.train.job import Job
from rlprm.runs.atomic import write_text
from rlprm.runs.folder import RunFolder
from rlprm.runs.tracking import log_table, start_wandb
from rlprm.types import Problem

logger = logging.getLogger(__name__)

_AUDITED = "design.json"
_MOST_SLICES = 20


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
                f"{len(self.design.trials(arm))} tuning trials; {finished.count(arm)} finished"
            )
        return "\n".join(lines)

    def run(self, launcher: Launcher) -> str:
        """Returns the finding, for the terminal."""
        runner = Runner(self.design, self.folder, self.results, launcher)
        runner.open(self.outline)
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

    def needs_audit(self) -> bool:
        """Not if this very design has had one."""
        if self.arms or self.design.base.get("audit") is None:
            return False
        stamp = self.results.audit / _AUDITED
        return not stamp.exists() or stamp.read_text(encoding="utf-8") != self._audit_stamp()

    def _audit_stamp(self) -> str:
        return json.dumps([self.design.base["audit"], *map(self.design.digest, self.design.arms)], sort_keys=True)

    def _audit(self, launcher: Launcher) -> None:
        """One worker makes it, while any others go on to runs. If it fails, the study goes on without it."""
        folder = self.results.audit.resolve()
        with suppress(Timeout), FileLock(self.folder / ".audit.lock", timeout=0), launcher.forwarding_signals():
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
                    log_table(run, table.name, *table.flat())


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
