"""Before RL: whether each PRM ranks the starting policy's rollouts as well as baselines that need no model."""

import logging
from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from rlprm.errors import UserError
from rlprm.labelling import Solution
from rlprm.metrics.estimates import Interval
from rlprm.metrics.solutions import evaluate_solutions
from rlprm.metrics.steps import Metrics, Scored
from rlprm.pipeline.loading import LoadedRecipe
from rlprm.pipeline.prm.scoring import describe_solutions, solutions
from rlprm.pipeline.train.logbook import Logbook
from rlprm.rewards.process import ProcessReward
from rlprm.trainers.rl.grpo import GRPOTrainer
from rlprm.types import Group

logger = logging.getLogger(__name__)

_FEWEST_QUESTIONS = 8
_REMEDY = (
    "Train it on this policy's own mistakes (`prm.labels: {method: derivation}`), label more problems, or give it "
    "evidence; or remove it from `rewards`. To train with it anyway, set `prm_check.stop: false`."
)


class PrmCheck(TrainerCallback):
    """It samples as training begins, since only then is the policy on its devices. A placebo is not checked."""

    def __init__(self, job: LoadedRecipe, trainer: GRPOTrainer, logbook: Logbook) -> None:
        self._job, self._trainer, self._logbook = job, trainer, logbook
        names = {each.name for each in job.recipe.rewards if each.prm and each.weight and not each.prm.shuffled}
        self._rewards = {each.name: each.reward for each in trainer.rewards if each.name in names}

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        settings, data = self._job.recipe.prm_check, self._job.data
        problems = [each for each in data.validation or data.train if each.reference.answer]
        if state.global_step or not (settings and self._rewards and problems):
            return
        with self._logbook.stopwatch.phase("prm_check"):
            groups = self._trainer.sample(problems[: settings.problems], settings.samples)
            found = {name: self._measure(reward, groups) for name, reward in self._rewards.items()}
        self._logbook.record_prm_checks(found)
        for name, metrics in found.items():
            if finding := fault_of(name, metrics):
                if settings.stop:
                    raise UserError(f"{finding}, so it may not steer the policy. {_REMEDY}")
                logger.warning("%s.", finding)

    def _measure(self, reward: ProcessReward, groups: Sequence[Group]) -> Metrics:
        """Over all ranks' groups. A rollout that was cut off is left out, since its steps may all be right."""
        groups = [part for group in groups for part in group.as_seen()]
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        scored: list[Scored] = []
        for (group, rollout), verdict in zip(pairs, reward.score(groups) if groups else (), strict=True):
            if verdict and not rollout.truncated:
                solution = Solution.of(group, rollout, self._job.grader.grade(group.problem, rollout).correct)
                scored.append((solution.labelled([None] * len(solution.steps)), verdict.scores))
        return evaluate_solutions(list(solutions(gather_object(scored))))


def fault_of(name: str, metrics: Metrics) -> str | None:
    """It goes by intervals, or chance would decide between a good PRM and voting, which is often as good."""
    if (mixed := metrics["mixed_questions"]) < _FEWEST_QUESTIONS:
        said = "'%s' is not checked: it scored both right and wrong rollouts of only %d problems. %s"
        logger.warning(said, name, mixed, "Raise `prm_check.problems`.")
        return None
    logger.info("'%s' on the starting policy's rollouts. %s", name, "\n".join(describe_solutions(metrics)))
    ranks = f"Within a question, '{name}' ranks this policy's rollouts"
    if _bounds(metrics, "auroc_within_question")[0] <= 0.5:
        return f"{ranks} no better than chance might"
    for baseline, own in metrics["baselines"].items():
        if _bounds(own, "prm_lead")[1] < 0:
            return f"{ranks} worse than the {baseline} baseline"
        if own["prm_lead"] < 0:
            logger.warning("%s about as well as the %s baseline, and may add little.", ranks, baseline)
    return None


def _bounds(metrics: Metrics, name: str) -> Interval:
    """There is no interval if every question gave the same figure."""
    return metrics[f"{name}_interval"] or (metrics[name], metrics[name])
