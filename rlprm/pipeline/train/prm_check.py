"""Before RL: whether each PRM ranks the starting policy's rollouts better than baselines that need no model."""

import logging
from collections.abc import Sequence
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from rlprm.config.rewards import PrmCheckSettings
from rlprm.errors import UserError
from rlprm.labelling import Solution
from rlprm.metrics.solutions import evaluate_solutions
from rlprm.metrics.steps import Metrics, Scored
from rlprm.pipeline.loading import LoadedRecipe, frozen_policy
from rlprm.pipeline.prm.scoring import describe_solutions, solutions
from rlprm.rewards.process import ProcessReward
from rlprm.rollout.grading import Grader
from rlprm.types import Group

logger = logging.getLogger(__name__)

FEWEST_QUESTIONS = 8
"""With both right and wrong rollouts. Fewer say nothing about a PRM."""
_REMEDY = (
    "Train it on this policy's own mistakes (`prm.labels: {method: derivation}`), label more problems, or give it "
    "evidence; or remove it from `rewards`. To train with it anyway, set `prm_check.stop: false`."
)


def check_prms(job: LoadedRecipe, policy: str, rewards: Sequence[ProcessReward]) -> dict[str, Metrics]:
    """By reward. Every rank must call it. Without validation problems it takes training ones, which flatters a PRM."""
    settings, ranks = job.recipe.prm_check, PartialState()
    problems = [each for each in job.data.validation or job.data.train if each.reference.answer]
    if not (settings and rewards and problems):
        return {}
    places = range(ranks.process_index, min(len(problems), settings.problems), ranks.num_processes)
    seeds = [(job.recipe.seed, place) for place in places]
    sampler = frozen_policy(job.recipe, policy, job.tools)
    groups = sampler.sample([problems[place] for place in places], settings.samples, seeds)
    found = {}
    for reward in rewards:
        found[reward.name] = evaluate_solutions(list(solutions(gather_object(_scored(reward, groups, job.grader)))))
        judge(reward.name, found[reward.name], settings)
    return found


def _scored(reward: ProcessReward, groups: Sequence[Group], grader: Grader) -> list[Scored]:
    """A rollout that was cut off is left out, since its steps may all be right."""
    pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
    scored: list[Scored] = []
    for (group, rollout), verdict in zip(pairs, reward.score(groups) if groups else (), strict=True):
        if verdict and not rollout.truncated:
            solution = Solution.of(group, rollout, grader.grade(group.problem, rollout).correct)
            scored.append((solution.labelled([None] * len(solution.steps)), verdict.scores))
    return scored


def judge(name: str, metrics: dict[str, Any], settings: PrmCheckSettings) -> None:
    if (mixed := metrics["mixed_questions"]) < FEWEST_QUESTIONS:
        logger.warning(
            "'%s' is not checked: only %d problems got both right and wrong rollouts. Raise `prm_check.problems`.",
            name,
            mixed,
        )
        return
    table, own = "\n".join(describe_solutions(metrics)), metrics["auroc_within_question"]
    logger.info("'%s' on the starting policy's rollouts. %s", name, table)
    if unbeaten := [key for key, other in metrics["baselines"].items() if other["auroc_within_question"] >= own]:
        finding = f"Within a question, '{name}' ranks this policy's rollouts no better than {' and '.join(unbeaten)} do"
        if settings.stop:
            raise UserError(f"{finding}, so it may not steer the policy. {_REMEDY}")
        logger.warning("%s.", finding)
