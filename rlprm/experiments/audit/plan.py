"""What an audit compares, and on which problems. All of it is checked before any weights load."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from rlprm.config.recipe import Recipe, validate_recipe
from rlprm.config.resolve import read_recipe
from rlprm.config.rewards import RewardSpec, build_plugin, build_prm_reward, check_prm
from rlprm.credit.tree import TreeRule
from rlprm.errors import UserError
from rlprm.experiments.ablation.design import Design
from rlprm.pipeline.train.job import Job, prepare
from rlprm.rewards.base import CallReward
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.grading import Grader
from rlprm.rollout.trees import TreeSettings
from rlprm.settings import Settings
from rlprm.tasks.generated.case import Case, is_generated
from rlprm.trainers.rl.checks import check_problems
from rlprm.types import Problem
from rlprm.validation import validate


class AuditSettings(Settings):
    rewards: list[Any] = []
    """Further rewards, written as under the recipe's `rewards`. Each is audited alone."""
    problems: int = Field(default=32, gt=1)
    """From data.validation, or from data.train if there is none."""
    reference: Literal["auto", "exact", "monte_carlo"] = "auto"
    """`auto` is exact for generated problems."""
    completions: int = Field(default=4, gt=0)
    """From each prefix, for Monte-Carlo values."""
    probes: int = Field(default=12, ge=0)
    """On how many of the problems hacks are tried."""
    sprm_problems: int = Field(default=32, gt=0)
    """Training problems, on whose rollouts an SPRM head is fitted."""


class _Section(Settings):
    audit: AuditSettings


@dataclass(frozen=True)
class Plan:
    file: Path
    settings: AuditSettings
    job: Job
    """Of the policy that every signal is measured on."""
    signals: dict[str, Recipe]
    """An ablation's arms; or else the recipe's rewards, alone and together."""
    output_dir: str | None
    """Only a flag sets it: the recipe's own is for its training."""

    @classmethod
    def read(cls, source: str, flags: Mapping[str, Any], arms: Mapping[str, Job] | None = None) -> Self:
        """`arms` are an ablation's, if they have been checked already."""
        fields, places = read_recipe(source, deepcopy(flags))
        file = places.recipes[0]
        settings = validate(_Section, {"audit": fields.get("audit") or {}}, file).audit
        if fields.get("ablation") is None:
            job = prepare(fields, places)
            own = job.recipe.rewards
            signals = {spec.name: _alone(spec, job) for spec in own}
            signals |= {" + ".join(signals): job.recipe} if len(own) > 1 else {}
        else:
            design = Design.read(source, flags)
            jobs = arms or design.check()
            job, signals = jobs[design.baseline], {arm: each.recipe for arm, each in jobs.items()}
        if settings.rewards:
            further, _ = read_recipe(source, {"rewards": deepcopy(settings.rewards)})
            for spec in validate_recipe(fields | {"rewards": further["rewards"]}, file).located(places).rewards:
                if spec.name in signals:
                    raise UserError(f"{file}: audit.rewards has a second '{spec.name}'. Give it its own `name`.")
                signals[spec.name] = _alone(spec, job)
        plan = cls(file, settings, job, signals, str(flags.get("output_dir") or "") or None)
        Grader().check(plan.problems)
        for problem in plan.problems if settings.reference == "exact" else ():
            Case.of(problem)
        return plan

    @property
    def problems(self) -> list[Problem]:
        return (self.job.data.validation or self.job.data.train)[: self.settings.problems]

    @property
    def is_exact(self) -> bool:
        return self.settings.reference != "monte_carlo" and all(map(is_generated, self.problems))

    def describe(self) -> str:
        reference = "exact step truth" if self.is_exact else "Monte-Carlo step values"
        return f"An audit of {', '.join(self.signals)} on {len(self.problems)} problems, against {reference}"


def _alone(spec: RewardSpec, job: Job) -> Recipe:
    """Under GRPO at a weight of 1, and in trees if its rule needs them."""
    recipe, train = job.recipe, job.data.train
    (alone,) = rewards = RewardManager([build_prm_reward(spec, None) if spec.prm else build_plugin(spec)])
    if isinstance(alone.reward, CallReward) and not job.tools:
        raise UserError(f"The reward '{spec.name}' scores tool calls, and there are no tools. Add `tools`.")
    check_problems(train, rewards, job.tools)
    if spec.prm:
        check_prm(spec.prm, spec.prm.problems_to_label(recipe.data, train))
    tree = recipe.tree or (TreeSettings() if isinstance(alone.rule, TreeRule) else None)
    changes = {"rewards": [spec.model_copy(update={"weight": 1.0})], "trainer": recipe.trainer | {"algorithm": "grpo"}}
    return recipe.model_copy(update=changes | {"tree": tree})
