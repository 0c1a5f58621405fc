"""A whole ablation: its folder, its outline and its runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Self

from rlprm.errors import UserError, suggest
from rlprm.experiments.ablation.design import Design, Run
from rlprm.experiments.ablation.results import RESULTS, Outline, ResultsFile, to_bits
from rlprm.experiments.ablation.sharing import shared_prms
from rlprm.pipeline.train.job import Job
from rlprm.types import Problem

_MOST_SLICES = 20


@dataclass(frozen=True)
class Study:
    design: Design
    jobs: dict[str, Job]
    outline: Outline
    folder: Path
    ledger: ResultsFile

    @classmethod
    def of(cls, design: Design, results: Path | None) -> Self:
        """Its folder has no date in its name, so that the same command goes on with the same study."""
        if results and results.suffix != ".csv":
            raise UserError(f"--results {results} must end in .csv.")
        jobs = design.check()
        folder = Path(str(design.base.get("output_dir") or Path("runs", design.name))).expanduser().resolve()
        return cls(
            design, jobs, _outline(design, jobs[design.baseline]), folder, ResultsFile(results or folder / RESULTS)
        )

    def open(self) -> None:
        if (self.folder / "recipe.yaml").exists():
            raise UserError(f"{self.folder} holds a single run. Choose another output_dir.")
        try:
            for folder in (self.folder, self.ledger.path.parent):
                folder.mkdir(parents=True, exist_ok=True)
            self.ledger.open(self.outline, {arm: self.design.digest(arm) for arm in self.design.arms})
        except OSError as error:
            raise UserError(f"Cannot write to {error.filename}: {error.strerror}. Choose another folder.") from None

    def runs(self, arms: Sequence[str] = ()) -> list[Run]:
        for arm in set(arms) - set(self.design.arms):
            raise UserError(f"There is no arm '{arm}'. {suggest(arm, self.design.arms)}")
        return [run for run in self.design.schedule() if not arms or run.arm in arms]

    def describe(self) -> str:
        unit, amount = self.outline.budget
        finished = [row.arm for row in self.ledger.rows() if row.status == "finished"]
        lines = [
            f"{self.outline.run_count} runs of {amount:,.0f} {unit} each, evaluated on "
            f"{self.outline.problems} problems, in {self.folder}"
        ]
        for arm, job in self.jobs.items():
            seeds, rewards = self.outline.seeds[arm], " + ".join(spec.name for spec in job.recipe.rewards)
            lines.append(
                f"  {arm}: {rewards}{', in trees' * bool(job.recipe.tree)}; seeds {', '.join(map(str, seeds))}; "
                f"{len(self.design.trials(arm))} tuning trials; {finished.count(arm)} finished"
            )
        return "\n".join(lines)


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
        shared_prms=shared_prms(design),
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
