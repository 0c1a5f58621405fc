"""An audit: its plan, which is checked before any weights load, and carrying it out."""

import logging
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any, Literal

import transformers
from more_itertools import sliced
from pydantic import Field
from tqdm.auto import tqdm

from rlprm.config.recipe import Recipe, algorithm, validate_recipe
from rlprm.config.resolve import read_recipe
from rlprm.config.rewards import PrmSpec, RewardSpec, build_rewards, open_prms
from rlprm.credit import PluginRule
from rlprm.credit.blame import Blame
from rlprm.credit.tree import TreeRule
from rlprm.credit.turns import PerTurn
from rlprm.errors import UserError
from rlprm.experience.advantages import is_settled
from rlprm.experience.generation import GenerationBatch
from rlprm.experience.records import rollout_records
from rlprm.experiments.ablation.design import Design
from rlprm.experiments.audit import signals
from rlprm.experiments.audit.forecast import forecast
from rlprm.experiments.findings import AUDIT, REFERENCES, Findings, SignalCost, SignalFindings
from rlprm.labelling.methods import Completer
from rlprm.models.loading import device_name
from rlprm.pipeline.loading import check_prompt_lengths, frozen_model, frozen_policy
from rlprm.pipeline.stages import check_prm, ready_prm, starting_policy
from rlprm.pipeline.train.rl import Job, prepare
from rlprm.rewards.base import CallReward, OwnsPhase, Reward, Setup
from rlprm.rewards.environment import EnvironmentReward, TurnReward
from rlprm.rewards.expert import ExpertStepReward
from rlprm.rewards.functions import FunctionReward, ModelReward
from rlprm.rewards.manager import RewardManager
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rewards.sprm import SprmReward
from rlprm.rewards.teacher import TeacherReward
from rlprm.rollout.grading import Grader
from rlprm.rollout.trees import Trees, TreeSettings
from rlprm.runs.folder import ROLLOUTS, RunFolder
from rlprm.runs.machine import device_seconds
from rlprm.runs.storage import seconds_spent, write_text
from rlprm.settings import Settings, validate
from rlprm.tasks.generated import generator_of, is_generated
from rlprm.trainers.rl.inputs import check_problems
from rlprm.types import Group, Problem

logger = logging.getLogger(__name__)

_GROUPS_KEPT = 4
_DEFAULT_GROUP = 8
_NO_CRITIC = "PPO's advantages come from a critic, which only training makes."


class AuditSettings(Settings):
    rewards: list[Any] = []
    """Further rewards, written as under the recipe's `rewards`. Each is a signal of its own."""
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


class Plan:
    """A signal is a recipe: each arm of an ablation; or else each of the recipe's rewards, and all of them together.

    `arms` are an ablation's jobs, if they have been checked already.
    """

    def __init__(self, source: str, flags: Mapping[str, Any], arms: Mapping[str, Job] | None = None) -> None:
        fields, paths = read_recipe(source, deepcopy(flags))
        self.output_dir = str(flags.get("output_dir") or "") or None  # the recipe's own is for its training
        file = paths.recipes[0]
        self.settings = settings = validate(_Section, {"audit": fields.get("audit") or {}}, file).audit
        if fields.get("ablation") is None:
            self.job = job = prepare(fields, paths)
            self.signals = {spec.name: _signal_of(spec, job) for spec in job.recipe.rewards}
            if len(self.signals) > 1 and all(own.rewards != job.recipe.rewards for own in self.signals.values()):
                self.signals[" + ".join(self.signals)] = job.recipe
        else:
            design = Design(source, flags)
            jobs = arms or design.check()
            self.job, self.signals = jobs[design.baseline], {arm: each.recipe for arm, each in jobs.items()}
        if settings.rewards:
            further, _ = read_recipe(source, {"rewards": deepcopy(settings.rewards)})
            for spec in validate_recipe(fields | {"rewards": further["rewards"]}, file).located(paths).rewards:
                if spec.name in self.signals:
                    raise UserError(f"{file}: audit.rewards has a second '{spec.name}'. Give it its own `name`.")
                self.signals[spec.name] = _signal_of(spec, self.job)
        self.problems = (self.job.data.validation or self.job.data.train)[: settings.problems]
        Grader().check(self.problems)
        for problem in self.problems if settings.reference == "exact" else ():
            generator_of(problem)
        self.is_exact = settings.reference != "monte_carlo" and all(map(is_generated, self.problems))

    def describe(self) -> str:
        reference = REFERENCES["exact" if self.is_exact else "monte_carlo"]
        return f"An audit of {', '.join(self.signals)} on {len(self.problems)} problems, against {reference}"


def _signal_of(spec: RewardSpec, job: Job) -> Recipe:
    """One reward, under GRPO at a weight of 1, and in trees if its rule needs them.

    A PRM's default rule and a user's build on the advantages so far, so they keep the whole-rollout rewards.
    """
    recipe, train = job.recipe, job.data.train
    (alone,) = rewards = build_rewards([spec])
    if isinstance(alone.reward, CallReward) and not (job.tools or recipe.environment):
        raise UserError(f"The reward '{spec.name}' scores tool calls, and there are no tools. Add `tools`.")
    if isinstance(alone.reward, EnvironmentReward | TurnReward):
        alone.reward.check_setup(Setup(job.args, [], False, True, False, recipe.environments))
    check_problems(train, rewards, job.tools, recipe.environments)
    if spec.prm:
        check_prm(job, spec.prm)
    specs = [spec.model_copy(update={"weight": 1.0})]
    if isinstance(alone.rule, Blame | PerTurn | PluginRule) or (spec.prm and spec.credit is None):
        plain = {
            each.name
            for each in job.rewards
            if isinstance(each.reward, Reward) and not isinstance(each.reward, OwnsPhase)
        }
        specs = [other for other in recipe.rewards if other.name in plain - {spec.name}] + specs
    tree = recipe.tree or (TreeSettings() if isinstance(alone.rule, TreeRule) else None)
    return recipe.model_copy(update={"rewards": specs, "trainer": recipe.trainer | {"algorithm": "grpo"}, "tree": tree})


def run_audit(plan: Plan) -> Path:
    """Returns its folder."""
    transformers.logging.disable_progress_bar()
    job, recipe = plan.job, plan.job.recipe
    with RunFolder.begin(plan.output_dir, f"{job.file.stem}-audit", recipe.to_yaml(), resumes_from="") as folder:
        check_prompt_lengths(recipe, job.tools, plan.problems)
        weights = starting_policy(job)
        audited = {name: own for name, own in plan.signals.items() if algorithm(own) == "grpo"}
        prms = {
            name: {reward: ready_prm(replace(job, recipe=own), prm, weights) for reward, prm in own.prms.items()}
            for name, own in audited.items()
        }
        start, auditor = perf_counter(), _Auditor(plan, weights, folder)
        measured = {name: auditor.measure(name, own, prms[name]) for name, own in audited.items()}
        findings = Findings(
            name=job.file.stem,
            model=recipe.model,
            seed=recipe.seed,
            reference="exact" if plan.is_exact else "monte_carlo",
            problems=len(plan.problems),
            accuracy=fmean(auditor.outcomes or [0]),
            steps_per_answer=fmean(auditor.step_counts or [0]),
            seconds=perf_counter() - start,
            hardware=device_name(),
            signals=measured,
            skipped={name: _NO_CRITIC for name in plan.signals if name not in audited},
        )
        write_text(folder.path / AUDIT, findings.model_dump_json(indent=1) + "\n")
    return folder.path


class _Auditor:
    """Signals that sample alike are measured on the very same rollouts."""

    def __init__(self, plan: Plan, weights: str, folder: RunFolder) -> None:
        self._plan, self._folder, recipe = plan, folder, plan.job.recipe
        self._model = frozen_model(recipe, weights)
        self._policy, self._grader = frozen_policy(recipe, self._model, plan.job.tools), plan.job.grader
        self._values = Completer(self._policy, self._grader, plan.settings.completions, recipe.seed)
        self._sample_once = cache(self._sample)
        self.outcomes: list[bool] = []
        self.step_counts: list[int] = []

    def measure(self, name: str, recipe: Recipe, prms: dict[str, PrmSpec]) -> SignalFindings:
        logger.info("Auditing %s", name)
        size = max(recipe.trainer.get("num_generations", _DEFAULT_GROUP), 2)
        groups, references, tried = self._sample_once(size, recipe.tree)
        rewards, one_off = self._rewards(recipe, prms)
        start = device_seconds()
        credited = signals.credit_groups(rewards, groups, recipe.trainer)
        cost = SignalCost(
            scoring_seconds=(device_seconds() - start) / len(credited),
            sampled_tokens=fmean(sum(each.sampled_tokens for each in group.rollouts) for group in groups),
            scorer_tokens=fmean(each.scored.scorer_tokens for each in credited),
            one_off_seconds=one_off,
        )
        self._keep(name, credited[:_GROUPS_KEPT])
        hacked = signals.credit_groups(rewards, [each.group for each in tried], recipe.trainer, False) if tried else []
        agreed, hacks = signals.agreement(credited, references), signals.payoffs(tried, hacked)
        plain = RewardManager([OutcomeReward(**self._grader.checker.model_dump())])
        gain = forecast([each.scored for each in credited], plain.score(self._sample_once(size, None)[0]), recipe.tree)
        return SignalFindings(credit_rules=rewards.rule_names, forecast=gain, agreement=agreed, hacks=hacks, cost=cost)

    def _sample(self, size: int, tree: TreeSettings | None) -> tuple[list[Group], list[Any], list[signals.Probe]]:
        """The groups, their rollouts' reference advantages, and the hacks to try."""
        groups = self._groups(self._plan.problems, size, tree)
        for group in groups:
            unforked = [
                rollout for rollout in group.rollouts if not (rollout.fork or rollout.is_lost)
            ]  # branches are no fair sample
            self.outcomes += [self._grader.grade(group.problem, rollout).correct for rollout in unforked]
            self.step_counts += [len(rollout.scorable) for rollout in unforked]
        if self._plan.is_exact:
            references = list(map(signals.exact_references, groups))
        else:
            references = signals.monte_carlo_references(groups, self._values, self._grader)
        probed = zip(groups[: self._plan.settings.probes], references, strict=False)
        tried = [probe for pair in probed for probe in signals.probes(*pair, self._policy.chains, self._grader)]
        return groups, references, tried

    def _groups(self, problems: Sequence[Problem], size: int, tree: TreeSettings | None = None) -> list[Group]:
        chains, together = replace(self._policy.chains, size=size), max(self._policy.batch_size // size, 1)
        strategy = Trees(chains, tree, self._grader) if tree else chains
        seeds = [(self._plan.job.recipe.seed, place) for place in range(len(problems))]
        parts = list(zip(sliced(problems, together), sliced(seeds, together), strict=True))
        batches = tqdm(parts, "Sampling", leave=False, unit="batch", delay=2)
        return [group for batch in batches for group in strategy.sample(self._policy.backend, *batch)]

    def _rewards(self, recipe: Recipe, prms: dict[str, PrmSpec]) -> tuple[RewardManager, float]:
        """With the seconds that they took to make."""
        manager = build_rewards(recipe.rewards)
        open_prms(manager, prms)
        rewards = [each.reward for each in manager]
        if any(isinstance(reward, ExpertStepReward) for reward in rewards):  # it goes first, and alone
            return RewardManager([signals.ExpertLikeness()]), 0
        seconds = sum(sum(seconds_spent(prm.path).values()) for prm in prms.values() if prm.path)
        train, chains = self._plan.job.data.train, self._policy.chains
        for reward in rewards:
            if isinstance(reward, FunctionReward | ModelReward | TeacherReward):
                reward.attach(self._model, chains, _idle_trainer)
            elif isinstance(reward, SprmReward):
                start = device_seconds()
                groups = self._groups(train[-self._plan.settings.sprm_problems :], _DEFAULT_GROUP)
                transformers.set_seed(self._plan.job.recipe.seed)
                reward.scorer = signals.fit_sprm(self._model, chains, groups, self._grader, reward.settings)
                seconds += device_seconds() - start
            reward.check([*train, *self._plan.problems])
        return manager, seconds

    def _keep(self, name: str, kept: list[signals.CreditedGroup]) -> None:
        """For the report's viewer: the same problems under each signal."""
        groups = {slot: each.scored for slot, each in enumerate(kept)}
        flat = {slot for slot, each in enumerate(kept) if each.is_flat}
        shown = GenerationBatch(groups, flat, {slot: is_settled(scored) for slot, scored in groups.items()})
        records = rollout_records(shown, chain.from_iterable(each.tokens for each in kept))
        self._folder.append(ROLLOUTS, ({"signal": name, **record} for record in records))


def _idle_trainer() -> dict[str, object]:
    return {"trainer_state": transformers.TrainerState(), "log_metric": lambda *_: None, "log_extra": lambda *_: None}
