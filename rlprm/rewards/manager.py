"""A run's rewards together, TRL's functions among them: calling them, and checking what they return."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import nullcontext
from copy import copy
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import nn
from transformers import PreTrainedModel
from trl.trainer.utils import get_callable_name

from rlprm.credit import BUILT_IN_RULES, PluginRule, credit_rule
from rlprm.credit.blame import Blame, Trust
from rlprm.credit.steps import Outcome
from rlprm.errors import UserError
from rlprm.rewards.base import BaseReward, CallReward, Reward, StepReward, UsesPolicy
from rlprm.rollout.chains import Chains
from rlprm.rollout.grading import Grader
from rlprm.tasks.answers import Grade
from rlprm.tools.running import start_awaiting
from rlprm.types import Group, Problem, Rollout, Verdict

AnyReward = BaseReward | Callable[..., Any]
_SUPPLIED = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}


@dataclass
class WeightedReward:
    name: str
    reward: Any
    weight: float
    rule: Any
    """None for a whole-rollout reward that is summed with its like and normalised, as in TRL."""
    trust: Trust = field(default_factory=Trust)

    @property
    def is_adaptive(self) -> bool:
        return isinstance(self.rule, Blame) and self.rule.adaptive

    def score(self, groups: Sequence[Group]) -> list[Any]:
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        device = "cuda" if torch.cuda.is_available() else "cpu"
        # Groups are scored while the sampler is open, and its autocast would overrule a reward model's precision.
        with nullcontext() if self.reward.runs_policy else torch.autocast(device, enabled=False):
            results = self.reward.score(groups)
        if (listed := _listed(results)) is None or len(listed) != len(rollouts):
            found = f"{results!r:.80}" if listed is None else f"{len(listed)} results"
            raise UserError(
                f"The reward '{self.name}' returned {found} for {len(rollouts)} rollouts. Return one for each."
            )
        if isinstance(self.reward, Reward):
            return [_as_score(self.name, result) for result in listed]
        check = _as_verdict if isinstance(self.reward, StepReward) else _as_call_scores
        return [check(self.name, *pair) for pair in zip(listed, rollouts, strict=True)]


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    rewards: Sequence[WeightedReward]
    results: dict[str, list[Any]]
    """By reward, for each rollout: a score, a `Verdict` or a score for each call; or None."""
    grades: list[Grade | None]
    """For each rollout; None where there is no gold answer."""

    @property
    def totals(self) -> list[float | None]:
        """For each rollout, the weighted sum of the whole-rollout rewards."""
        whole = [each for each in self.rewards if isinstance(each.reward, Reward)]
        return [weighted_sum(scores, [each.weight for each in whole]) for scores in self.by_rollout(whole)]

    @property
    def outcomes(self) -> list[bool]:
        return [bool(grade and grade.correct) for grade in self.grades]

    @property
    def scorer_tokens(self) -> int:
        return sum(each.tokens for column in self.results.values() for each in column if isinstance(each, Verdict))

    def by_rollout(self, rewards: Sequence[WeightedReward]) -> list[list[Any]]:
        """Their results, (rollout, reward)."""
        return [[self.results[each.name][index] for each in rewards] for index in range(len(self.grades))]


class RewardManager:
    def __init__(self, rewards: Sequence[AnyReward], weights: Sequence[float] | None = None) -> None:
        if not rewards:
            raise UserError("There is no reward to train on. Name at least one.")
        weights = [1.0] * len(rewards) if weights is None else weights
        if len(weights) != len(rewards):
            raise UserError(f"There are {len(weights)} reward weights for {len(rewards)} rewards. Give one for each.")
        built = list(map(as_reward, rewards))
        names = _distinct([reward.name for reward in built])
        outcome = next((reward for reward in built if isinstance(reward, Grader)), None)
        rules = [_rule(reward, has_outcome=outcome is not None) for reward in built]
        self._rewards = list(map(WeightedReward, names, built, weights, rules))
        self.grader: Grader = outcome or Grader()
        """Accuracy is measured with the outcome reward's own checker, if there is one."""

    def __iter__(self) -> Iterator[WeightedReward]:
        return iter(self._rewards)

    def __len__(self) -> int:
        return len(self._rewards)

    @property
    def rule_names(self) -> dict[str, str | None]:
        """By reward, what logs and reports call its credit rule."""
        return {each.name: each.rule and each.rule.rule for each in self}

    def state(self) -> dict[str, Any]:
        """JSON data, for a checkpoint."""
        return {each.name: asdict(each.trust) for each in self if each.is_adaptive}

    def restore(self, state: Mapping[str, Any]) -> None:
        for each in self:
            if each.name in state:
                each.trust = Trust(**state[each.name])
            elif each.is_adaptive and each.reward.credit is None:  # the run began when this was the default rule
                each.rule = credit_rule("survivor")

    def only(self, kept: Iterable[WeightedReward]) -> Self:
        """With the same names and the same grader."""
        fewer = copy(self)
        fewer._rewards = list(kept)
        return fewer

    def score(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        results = {each.name: iter(each.score(groups)) for each in self}
        scored = []
        for group in groups:
            own = {name: [next(found) for _ in group.rollouts] for name, found in results.items()}
            has_gold = bool(group.problem.reference.answer)
            grades = [self.grader.grade(group.problem, rollout) if has_gold else None for rollout in group.rollouts]
            scored.append(ScoredGroup(group, self._rewards, own, grades))
        return scored


def weighted_sum(scores: Sequence[float | None], weights: Sequence[float]) -> float | None:
    terms = [score * weight for score, weight in zip(scores, weights, strict=True) if score is not None]
    return sum(terms) if terms else None


def as_reward(reward: AnyReward) -> BaseReward:
    if isinstance(reward, Reward | StepReward | CallReward):
        return reward
    if isinstance(reward, nn.Module | type) or not callable(reward):
        raise UserError(
            f"{reward!r:.80} is not a reward. Give a function, or an instance of `rlprm.Reward` or `rlprm.StepReward`; "
            "call a reward model from inside one of those."
        )
    return FunctionReward(reward)


def _rule(reward: Any, has_outcome: bool) -> Any:
    """A PRM's is `blame` by default. That only takes credit away, so with no outcome reward it is `survivor`."""
    default = ("blame" if has_outcome else "survivor") if isinstance(reward, StepReward) else None
    try:
        rule = credit_rule(credit) if (credit := reward.credit or default) else None
    except ValidationError as error:
        raise UserError(f"The reward '{reward.name}' has no valid `credit`: {error.errors()[0]['msg']}.") from None
    if isinstance(reward, Reward) and isinstance(rule, Outcome | None):
        return None
    scope = next(kind.scope for kind in (Reward, StepReward, CallReward) if isinstance(reward, kind))
    if isinstance(rule, PluginRule):
        _ = rule.function  # so that a rule that cannot be loaded is refused before any weights are
    elif rule is None or rule.scope != scope:
        names = ", ".join(name for name, kind in BUILT_IN_RULES.items() if kind.scope == scope)
        raise UserError(
            f"The reward '{reward.name}' scores {scope}, so its `credit` can only be one of: {names}; or your own."
        )
    return rule


def _distinct(names: Sequence[str]) -> Iterator[str]:
    for index, name in enumerate(names):
        earlier = names[:index].count(name)
        yield f"{name}_{earlier + 1}" if earlier else name


def _as_score(name: str, score: Any) -> float | None:
    try:
        number = math.nan if score is None else float(score)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.inf
    if math.isinf(number):
        raise UserError(f"The reward '{name}' returned the score {score!r:.80}. Return a finite number, or None.")
    return None if math.isnan(number) else number


def _as_verdict(name: str, result: Any, rollout: Rollout) -> Verdict | None:
    if result is None:
        return None
    verdict = result if isinstance(result, Verdict) else Verdict(tuple(_listed(result) or ()))
    scores = tuple(_as_score(name, score) for score in verdict.scores)
    if len(scores) != len(rollout.scorable) or any(score is not None and not 0 <= score <= 1 for score in scores):
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.scorable)} steps. "
            "Return a score from 0 to 1, or None, for each of its `step_texts`."
        )
    return replace(verdict, scores=scores)


def _as_call_scores(name: str, result: Any, rollout: Rollout) -> list[float] | None:
    if result is None:
        return None
    scores = [None] if (listed := _listed(result)) is None else [_as_score(name, score) for score in listed]
    if len(scores) != len(rollout.calls) or None in scores:
        raise UserError(
            f"The reward '{name}' returned {result!r:.80} for a rollout of {len(rollout.calls)} calls. "
            "Return a number for each of its `calls`, or None for the whole rollout."
        )
    return [score or 0.0 for score in scores]


def _listed(values: Any) -> list[Any] | None:
    """None unless it holds values in order. An array of no dimensions passes for an `Iterable`, and is none."""
    try:
        items = iter(values)
    except TypeError:
        return None
    return None if isinstance(values, str | Mapping | Set) else list(items)


class FunctionReward(Reward, UsesPolicy):
    """Calls a function, plain or async, with the keywords that TRL would give it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = get_callable_name(function)
        self._function = function
        unbound = function.func if isinstance(function, partial) else function
        self.scores_validation = all(getattr(each, "scores_validation", True) for each in (function, unbound))
        self._columns: set[str] = set()

    def attach(self, policy: PreTrainedModel, chains: Chains, trainer_keywords: Callable[[], dict[str, Any]]) -> None:
        self._tokenizer, self._trainer_keywords = chains.prompter.tokenizer, trainer_keywords

    def check(self, problems: Sequence[Problem]) -> None:
        # In a mixture, a column is passed even when no problem of the batch has it.
        columns = {column for problem in problems for column in _row(problem)}
        try:
            inspect.signature(self._function).bind(**dict.fromkeys([*columns, *_SUPPLIED]))
        except TypeError as error:
            raise UserError(
                f"The reward function '{self.name}' cannot be called: {error}. It must take `**kwargs`, and may ask "
                f"for: {', '.join([*sorted(_SUPPLIED), *sorted(columns)])}."
            ) from None
        self._columns |= columns

    def score(self, groups: Sequence[Group]) -> Sequence[float | None]:
        owners = [group for group in groups for _ in group.rollouts]
        rows = [_row(group.problem) for group in owners]
        ids = [rollout.ids for group in groups for rollout in group.rollouts]
        keywords = {column: [row.get(column) for row in rows] for column in self._columns} | self._trainer_keywords()
        keywords["prompts"] = [group.prompt for group in owners]
        keywords["completion_ids"] = ids
        keywords["completions"] = [self._completion(group, rollout) for group in groups for rollout in group.rollouts]
        scores = self._function(**keywords)
        return start_awaiting(scores).result() if inspect.isawaitable(scores) else scores

    def _completion(self, group: Group, rollout: Rollout) -> str | list[dict[str, Any]]:
        """Tool output is in messages of its own, as in TRL, and is left out of plain text."""
        ids, start = rollout.ids, 0
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        messages: list[dict[str, Any]] = []
        for reply, adjacent in groupby(rollout.calls, key=lambda call: call.output_tokens):
            calls = list(adjacent)
            made = [{"type": "function", "function": {"name": c.tool, "arguments": dict(c.arguments)}} for c in calls]
            said = ids[start : reply.start if isinstance(group.prompt, str) else calls[0].tokens.start]
            messages.append({"role": "assistant", "content": decode(said), "tool_calls": made})
            messages += [{"role": "tool", "name": call.tool, "content": call.output} for call in calls]
            start = reply.stop
        messages.append({"role": "assistant", "content": decode(ids[start:])})
        if isinstance(group.prompt, str):
            return "".join(message["content"] for message in messages if message["role"] == "assistant")
        return messages


def _row(problem: Problem) -> dict[str, Any]:
    query, reference = problem.query, problem.reference
    row = {"id": problem.id, "question": query.question, "context": query.context, "options": dict(query.options)}
    gold = {"answer": reference.answer, "steps": list(reference.steps)} if reference.answer else {}
    return {name: value for name, value in {**row, **gold, **problem.columns}.items() if name != "prompt"}
