"""From problems to labelled traces, by any of the methods; and from those to the best, for supervised training."""

from collections.abc import Sequence
from dataclasses import replace
from math import log2
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rlprm.labelling import Solution, about_problem, with_first_error
from rlprm.labelling.agreement import derivation_labels
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.labelling.methods import (
    Completer,
    FinPrmSettings,
    MonteCarloSettings,
    consensus,
    fin_prm_labels,
    judge_labels,
    monte_carlo_labels,
)
from rlprm.rollout.chains import FrozenPolicy
from rlprm.rollout.grading import Grader
from rlprm.scorers.base import Aggregation, StepScorer, aggregate_scores
from rlprm.scorers.judge import Judge, JudgeSettings
from rlprm.settings import Settings
from rlprm.tasks.answers import extract_answer
from rlprm.tasks.generated import generator_of, step_errors
from rlprm.types import LabelledTrace, Problem, Reference, Rollout

SAMPLED_TOGETHER = 96
_COMPLETED = ("monte_carlo", "consensus", "fin_prm")
_JUDGED = ("judge", "consensus", "fin_prm")

Method = Literal["corruptions", "derivation", "monte_carlo", "judge", "consensus", "fin_prm", "exact", "outcome"]


class LabelSettings(Settings):
    method: Method = "monte_carlo"
    problems: int = Field(default=500, gt=0)
    """At most this many are taken, from the start."""
    samples: int = Field(default=4, gt=0)
    """Traces for each problem."""
    temperature: float = Field(default=1.0, gt=0)
    seed: int = Field(default=0, ge=0, lt=2**32)
    monte_carlo: MonteCarloSettings = MonteCarloSettings()
    judge: JudgeSettings | None = None
    fin_prm: FinPrmSettings = FinPrmSettings()

    @model_validator(mode="after")
    def _has_its_judge(self) -> Self:
        if (self.method in _JUDGED) != (self.judge is not None):
            raise ValueError(f"`judge.model` is for the methods {', '.join(_JUDGED)}, and they need it")
        return self

    @property
    def batch_problems(self) -> int:
        return max(SAMPLED_TOGETHER // self.samples, 1)

    def rollouts_a_trace(self, steps: float) -> float:
        """The trace itself, and at most these completions of its prefixes."""
        if self.method not in _COMPLETED:
            return float(self.method != "corruptions")
        is_bisected = self.monte_carlo.form == "bisect" and self.method != "fin_prm"
        prefixes = log2(steps) + 1 if is_bisected else steps - 1 + 1 / self.samples
        return 1 + prefixes * self.monte_carlo.completions

    def check(self, problems: Sequence[Problem]) -> None:
        if self.method == "corruptions":
            corrupted_traces(problems[: self.problems], 1, self.seed)
        for problem in problems[: self.problems] if self.method == "exact" else ():
            generator_of(problem)

    def described(self) -> dict[str, Any]:
        """The settings that bear on a label."""
        used = {"method", "samples", "seed"} | (set() if self.method == "corruptions" else {"temperature"})
        used |= {"monte_carlo"} if self.method in _COMPLETED else set()
        used |= {"fin_prm"} if self.method == "fin_prm" else set()
        judge = {"judge": self.judge.model_dump(mode="json", exclude={"endpoint"})} if self.judge else {}
        return self.model_dump(mode="json", include=used) | judge


class Labeller:
    def __init__(
        self, settings: LabelSettings, policy: FrozenPolicy | None, grader: Grader, judge: Judge | None = None
    ) -> None:
        self.settings, self._grader, self._judge = settings, grader, judge
        self._policy = policy and policy.at(settings.temperature)
        self._planted: list[LabelledTrace] = []

    def batch(self, problems: Sequence[Problem], index: int) -> list[LabelledTrace]:
        """`samples` traces for each of the batch's `batch_problems`. No batch depends on any other."""
        settings, problems = self.settings, problems[: self.settings.problems]
        start = index * settings.batch_problems
        own, first = problems[start : start + settings.batch_problems], start * settings.samples
        if settings.method == "corruptions":
            self._planted = self._planted or corrupted_traces(problems, len(problems) * settings.samples, settings.seed)
        labelled = self._planted[first : first + len(own) * settings.samples] or self._sample_and_label(own, start)
        return [
            replace(item, id=str(number), about={**item.about, "labelling": settings.described()})
            for number, item in enumerate(labelled, start=first + 1)
        ]

    def _sample_and_label(self, problems: Sequence[Problem], start: int) -> list[LabelledTrace]:
        assert self._policy is not None
        seeds = [(self.settings.seed, start + place) for place in range(len(problems))]
        groups = self._policy.sample(problems, self.settings.samples, seeds)
        self._grader.prepare(groups)
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        solutions = [Solution.of(group, r, self._grader.grade(group.problem, r).correct) for group, r in pairs]
        faults = [self._fault(rollout) for _, rollout in pairs]
        labelled = iter(self.label([solution for solution, fault in zip(solutions, faults, strict=True) if not fault]))
        items = [s.dropped(fault) if fault else next(labelled) for s, fault in zip(solutions, faults, strict=True)]
        return [
            replace(item, about={**about_problem(solution.problem), "generator": self._policy.name, **item.about})
            for solution, item in zip(solutions, items, strict=True)
        ]

    def _fault(self, rollout: Rollout) -> str | None:
        if rollout.is_lost:
            return "its environment failed"
        if not rollout.scorable:
            return "it has no step"
        # Other methods would blame the missing answer on the last whole step.
        return "it was cut off" if rollout.truncated and self.settings.method != "exact" else None

    def label(self, solutions: Sequence[Solution]) -> list[LabelledTrace]:
        settings, judge = self.settings, self._judge
        if settings.method == "exact":
            return list(map(_exact_labels, solutions))
        if settings.method == "derivation":
            return derivation_labels(solutions)
        if settings.method == "outcome":
            return [solution.labelled([solution.correct] * len(solution.steps)) for solution in solutions]
        assert self._policy is not None
        values = Completer(self._policy, self._grader, settings.monte_carlo.completions, settings.seed)
        if judge is None:
            return monte_carlo_labels(solutions, values, settings.monte_carlo)
        if settings.method == "fin_prm":
            return fin_prm_labels(solutions, values, judge, settings.fin_prm)
        judged = judge_labels(solutions, judge)
        if settings.method == "judge":
            return judged
        return list(map(consensus, solutions, monte_carlo_labels(solutions, values, settings.monte_carlo), judged))


def _exact_labels(solution: Solution) -> LabelledTrace:
    errors = step_errors(solution.problem, solution.steps)
    position, error = next(((index, error) for index, error in enumerate(errors) if error), (None, None))
    return with_first_error(solution.trace, position, error, outcome=solution.correct)


def best_traces(traces: Sequence[LabelledTrace], scorer: StepScorer, rule: Aggregation, count: int) -> list[Problem]:
    """By a PRM's scores, one for each question. A trace must end in an answer that is not known to be wrong."""
    sound = (item for item in traces if item.outcome is not False and "dropped" not in item.about)
    usable = [item for item in sound if len(item.trace.steps) > 1 and extract_answer(item.trace.steps[-1])]
    totals = (aggregate_scores(verdict, rule) for verdict in scorer.score([item.trace for item in usable]))
    scored = [(total, item) for total, item in zip(totals, usable, strict=True) if total is not None]
    best: dict[tuple[str, str], Problem] = {}
    for total, item in sorted(scored, key=lambda pair: -pair[0]):
        query, (*steps, last) = item.trace.query, item.trace.steps
        steps += [] if last.lower().startswith("answer") else [last]
        reference = Reference(str(extract_answer(last)), tuple(steps))
        best.setdefault((query.asked, query.context), Problem(item.id, query, reference, {"prm_score": total}))
    return list(best.values())[:count]
