"""Supervised RL (arXiv 2510.25992): the policy takes one step at a time, and is paid for resembling the expert's."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from typing import Annotated

from pydantic import Field, validate_call

from rlprm.errors import UserError
from rlprm.rewards.base import OwnsPhase, Phase, Reward, Setup
from rlprm.rollout.chains import Chains
from rlprm.rollout.steps import THINK_CLOSE, THINK_OPEN, StepSettings
from rlprm.types import Group, Problem, Reference, Rollout

MALFORMED = -1.0
_TAIL_TOKENS = 8
_REQUEST = f"Think inside {THINK_OPEN}{THINK_CLOSE}, then write only the next step."


def likeness(step: str, expert: str) -> float:
    return SequenceMatcher(None, step, expert, autojunk=False).ratio()


class ExpertStepReward(Reward, OwnsPhase):
    """Makes the trainer ask for single steps of the gold derivations, in place of whole answers.

    Args:
        think: the policy must reason in `<think>` before its step, as in the paper. Otherwise it continues the steps
            so far, as if they were its own.
        min_spread: a group whose rewards have no greater standard deviation is not learnt from.
        refills: how many times such a group is replaced by one for another step.
        rounds: how many generation batches this lasts, before the other rewards take over on whole answers.
    """

    scores_validation = False

    @validate_call
    def __init__(
        self,
        think: bool = False,
        min_spread: Annotated[float, Field(ge=0)] = 0.002,
        refills: Annotated[int, Field(ge=0, le=100)] = 2,
        rounds: Annotated[int, Field(gt=0)] | None = None,
    ) -> None:
        self.name = "expert_step"
        self.think, self.min_spread, self.refills, self.rounds = think, min_spread, refills, rounds
        self._steps = StepSettings()

    def check(self, problems: Sequence[Problem]) -> None:
        if not any(problem.reference.steps for problem in problems):
            raise UserError(f"The reward '{self.name}' needs gold derivations. Give the training data `steps`.")

    def check_setup(self, setup: Setup) -> None:
        args, others = setup.args, [reward for reward in setup.rewards if reward is not self]
        if setup.has_critic or setup.has_tools or any(isinstance(reward, OwnsPhase) for reward in others):
            raise UserError(
                "Expert steps compare one group's attempts at one written step, so they go with GRPO, with no tools, "
                "and with no second expert-step reward. Remove one of the two."
            )
        if others and self.rounds is None:
            raise UserError(
                f"The reward '{self.name}' scores single steps and the others score whole answers, so they take turns. "
                "Set its option `rounds` to how long it goes first, or remove the others."
            )
        if not others and self.rounds is not None:
            raise UserError(f"No reward follows '{self.name}'. Add one such as outcome, or remove its option `rounds`.")
        passes = args.max_steps * args.gradient_accumulation_steps
        if self.rounds and 0 < passes <= self.rounds * args.steps_per_generation * args.num_iterations:
            raise UserError(
                f"trainer.max_steps ends the run before '{self.name}' hands over. Lower its option `rounds`."
            )
        if not others and setup.has_tree:
            raise UserError("A single step has nowhere to fork. Remove `tree`, or add a reward for whole answers.")

    def phase(self, problems: Sequence[Problem], chains: Chains) -> Phase:
        """A problem for each gold step, whose reference is that step alone; and chains that stop after one step."""
        self._steps = chains.steps
        steps = [self._step_problem(p, index) for p in problems for index in range(len(p.reference.steps))]
        one_step = replace(chains, sampling=replace(chains.sampling, stop=partial(self._has_stepped, chains)))
        return Phase(steps, one_step, self.refills, self.min_spread, self.rounds)

    def score(self, groups: Sequence[Group]) -> list[float]:
        return [
            self._score(rollout, group.problem.reference.steps[0]) for group in groups for rollout in group.rollouts
        ]

    def _score(self, rollout: Rollout, expert: str) -> float:
        action, _ = self._action(rollout.text)
        if rollout.truncated or not action:
            return MALFORMED
        return likeness(action, expert)

    def _action(self, text: str) -> tuple[str, bool]:
        return self._steps.first_step(text.partition(THINK_CLOSE)[2] if self.think else text)

    def _has_stepped(self, chains: Chains, ids: Sequence[int]) -> bool:
        decode = chains.prompter.tokenizer.decode
        may_end = self._steps.has_own_splitter or "\n" in decode(ids[-_TAIL_TOKENS:])
        return may_end and self._action(decode(ids))[1]

    def _step_problem(self, problem: Problem, index: int) -> Problem:
        query, steps = problem.query, problem.reference.steps
        columns = dict(problem.columns)
        if self.think:
            so_far = ["Steps so far:", *steps[:index]] if index else []
            query = replace(query, question="\n".join([query.question, *so_far, _REQUEST]))
            columns.pop("prompt", None)
        else:
            query = replace(query, given=steps[:index])
        return Problem(f"{problem.id}#{index + 1}", query, Reference("", steps[index : index + 1]), columns)
