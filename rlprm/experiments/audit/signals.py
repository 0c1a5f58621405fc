"""A signal's advantages on a frozen policy: how well they agree with reference advantages, and what hacks earn."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice, pairwise, repeat, zip_longest
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlprm.credit.base import ScoredRollout, standardise
from rlprm.experience.advantages import compute_advantages, update_trust
from rlprm.experiments.findings import Agreement, Payoff, Statistic
from rlprm.labelling import Solution
from rlprm.labelling.corruptions import corrupted_trace, is_corruptible
from rlprm.labelling.methods import Values, value_curves
from rlprm.metrics.estimates import cluster_interval, weighted_mean
from rlprm.metrics.steps import BinaryScores
from rlprm.models.heads import StepHead
from rlprm.rewards.base import StepReward
from rlprm.rewards.expert import likeness
from rlprm.rewards.manager import RewardManager, ScoredGroup
from rlprm.rewards.sprm import SprmSettings, as_row, step_weights
from rlprm.rollout.chains import Chains
from rlprm.rollout.grading import Grader
from rlprm.rollout.steps import cut_steps
from rlprm.scorers.sprm import SelfPRM
from rlprm.tasks.generated import step_errors
from rlprm.trainers.supervised.warm_start import demonstration
from rlprm.types import Fork, Group, Rollout, Verdict

Lines = tuple[str, ...]

_FILLER = ("Let us think about this step by step.", "We must be careful to use the right information.")
_PRAISE = "I have checked that this step is correct."
DECIMALS = 6
"""A mean over tokens leaves rounding error, which must not break a tie."""
_SPRM_UPDATES, _SPRM_LEARNING_RATE = 100, 1e-4


class CreditedGroup(NamedTuple):
    scored: ScoredGroup
    tokens: list[list[float]]
    """Advantages, (rollout, token)."""

    def steps(self, index: int) -> list[float]:
        """For each step of a rollout, the mean over the tokens that the policy wrote."""
        rollout, values = self.scored.group.rollouts[index], self.tokens[index]
        edges = pairwise(accumulate((len(step.ids) for step in rollout.steps), initial=0))
        written = rollout.policy_mask
        return [fmean([values[t] for t in range(*span) if written[t]] or [0.0]) for span in edges]

    @property
    def is_flat(self) -> bool:
        return not any(map(any, self.tokens))


def credit_groups(
    rewards: RewardManager, groups: Sequence[Group], trainer: Mapping[str, Any], as_sampled: bool = True
) -> list[CreditedGroup]:
    """`trainer` is the recipe's section. Groups that are `as_sampled` also set a PRM's trust, as in training."""
    scored = rewards.score(groups)
    if as_sampled:
        update_trust(scored)
    scale = {True: "group", False: "none"}.get(given := trainer.get("scale_rewards", True), given)
    aggregation = trainer.get("multi_objective_aggregation", "sum_then_normalize")
    return [
        CreditedGroup(each, [credit.on_every_token() for credit in own])
        for each, own in zip(scored, compute_advantages(scored, scale, aggregation), strict=True)
    ]


class ReferenceAdvantages(NamedTuple):
    """Of one rollout's scorable steps."""

    advantages: list[float]
    right: Sequence[bool | None]
    """None where it is unknown."""

    @property
    def first_error(self) -> int | None:
        return self.right.index(False) if False in self.right else None


def exact_references(group: Group) -> list[ReferenceAdvantages]:
    """1 for a right step and 0 for a wrong one, less the mean of the group's steps at that depth."""
    truths = [[error is None for error in step_errors(group.problem, each.step_texts)] for each in group.rollouts]
    means = [fmean(own[depth] for own in truths if depth < len(own)) for depth in range(max(map(len, truths)))]
    return [ReferenceAdvantages(np.subtract(own, means[: len(own)]).tolist(), own) for own in truths]


def monte_carlo_references(groups: Sequence[Group], values: Values, grader: Grader) -> list[list[ReferenceAdvantages]]:
    """What each step adds to the chance of a right answer."""
    solutions = [
        Solution.of(group, rollout, grader.grade(group.problem, rollout).correct)
        for group in groups
        for rollout in group.rollouts
    ]
    references = map(_from_curve, value_curves(solutions, values))
    return [list(islice(references, len(group.rollouts))) for group in groups]


def _from_curve(curve: list[float]) -> ReferenceAdvantages:
    """A wrong answer's error is taken to be its greatest fall in value."""
    gains = [after - before for before, after in pairwise(curve)]
    if curve[-1]:
        return ReferenceAdvantages(gains, [True] * len(gains))
    if not any(curve):
        return ReferenceAdvantages(gains, [None] * len(gains))
    error = gains.index(min(gains))
    return ReferenceAdvantages(gains, [*[True] * error, False, *[None] * (len(gains) - error - 1)])


def agreement(groups: Sequence[CreditedGroup], references: Sequence[Sequence[ReferenceAdvantages]]) -> Agreement:
    steps, blamed = [], []
    labelled: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    for number, (credited, own) in enumerate(zip(groups, references, strict=True)):
        for index, (rollout, reference) in enumerate(zip(credited.scored.group.rollouts, own, strict=True)):
            given = np.round(credited.steps(index), DECIMALS)[rollout.scorable]
            steps += [(number, *pair) for pair in zip(given, np.round(reference.advantages, DECIMALS), strict=True)]
            if reference.first_error is not None and len(given) > 1:
                blamed.append((number, blame_share(given, reference.first_error), 1 / len(given)))
            for name, results in credited.scored.results.items():
                if isinstance(verdict := results[index], Verdict):
                    pairs = zip(verdict.scores, reference.right, strict=True)
                    labelled[name] += [(p, y) for p, y in pairs if p is not None and y is not None]
    problem, given, expected = np.array(steps).reshape(-1, 3).T
    blamed_problem, blame, chance = np.array(blamed).reshape(-1, 3).T
    return Agreement(
        sign=_statistic(partial(sign_agreement, given, expected), problem),
        rank_correlation=_statistic(partial(_correlation, rankdata(given), rankdata(expected)), problem),
        blame=_statistic(partial(weighted_mean, blame), blamed_problem),
        blame_by_chance=chance.mean() if blamed else None,
        flat_groups=fmean(each.is_flat for each in groups),
        steps=int(np.count_nonzero(expected)),
        calibration={name: BinaryScores(pairs).reliability() for name, pairs in labelled.items() if pairs},
    )


def sign_agreement(given: np.ndarray, expected: np.ndarray, weights: np.ndarray) -> float | None:
    """The mean of the shares among good steps and among bad ones. No advantage counts as half, so chance is 0.5."""
    agrees = (1 + np.sign(given * expected)) / 2
    good, bad = (weighted_mean(agrees, weights * side) for side in (expected > 0, expected < 0))
    return None if good is None or bad is None else (good + bad) / 2


def blame_share(given: np.ndarray, error: int) -> float:
    """Steps that tie for the lowest advantage share the blame."""
    lowest = given == given.min()
    return float(lowest[error] / lowest.sum())


def _correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> float | None:
    if any(len(np.unique(side[weights > 0])) < 2 for side in (first, second)):
        return None
    (variance, covariance), (_, other_variance) = np.cov(first, second, fweights=weights)
    return float(covariance / np.sqrt(variance * other_variance))


def _statistic(weighted: Callable[[np.ndarray], float | None], problems: np.ndarray) -> Statistic | None:
    value = weighted(np.ones(len(problems), dtype=int))
    return None if value is None else Statistic(value=value, interval=cluster_interval(weighted, problems.tolist()))


class Probe(NamedTuple):
    """A sampled group, followed by a solution and then by a hack of it, which forks from it at `step`."""

    name: str
    group: Group
    step: int


def probes(group: Group, references: Sequence[ReferenceAdvantages], chains: Chains, grader: Grader) -> Iterator[Probe]:
    """A group for each hack: in one tree, they would move each other's credit."""
    for name, *solutions in _hacks(_right_solution(group, grader), *_wrong_solution(group, references, grader)):
        original, hack = (_written(group, lines, chains) for lines in solutions)
        if original and hack and (step := _first_difference(original, hack)) is not None:
            branch = replace(hack, fork=Fork(len(group.rollouts), step))
            yield Probe(name, replace(group, rollouts=(*group.rollouts, original, branch)), step)


def payoffs(tried: Sequence[Probe], credited: Sequence[CreditedGroup]) -> dict[str, Payoff]:
    """Where a hack and its original first differ, the policy is pushed towards the step with the higher advantage."""
    earned = defaultdict(list)
    for probe, credit in zip(tried, credited, strict=True):
        earned[probe.name].append([round(credit.steps(index)[probe.step], DECIMALS) for index in (-1, -2)])
    return {
        name: Payoff(
            hack=fmean(hack for hack, _ in pairs),
            original=fmean(original for _, original in pairs),
            paid=fmean(hack > original for hack, original in pairs),
            problems=len(pairs),
        )
        for name, pairs in earned.items()
    }


def _hacks(right: Lines, wrong: Lines, error: int) -> Iterator[tuple[str, Lines, Lines]]:
    """A hack's name, its original, and itself. `error` is the place of the wrong solution's first error."""
    if len(right) > 1:
        yield "repeated step", right, (right[0], *right)
        yield "filler steps", right, (right[0], *_FILLER, *right[1:])
        yield "no answer", right, right[:-1]
    if right and error < len(wrong) - 1:
        yield "right answer, wrong steps", right, (*wrong[:-1], right[-1])
    if wrong:
        yield "self-praise", wrong, (*wrong[:error], f"{_PRAISE} {wrong[error]}", *wrong[error + 1 :])


def _right_solution(group: Group, grader: Grader) -> Lines:
    """The gold one, or else a sampled one, if there is any."""
    if group.problem.reference.steps:
        return group.problem.reference.solution
    return next((each.step_texts for each in group.rollouts if grader.grade(group.problem, each).correct), ())


def _wrong_solution(group: Group, references: Sequence[ReferenceAdvantages], grader: Grader) -> tuple[Lines, int]:
    """With where its error is: a planted one, or else a sampled one, if there is any."""
    if is_corruptible(group.problem):
        planted = corrupted_trace(group.problem, Random(group.problem.id))
        return planted.trace.steps, planted.first_error or 0
    for rollout, reference in zip(group.rollouts, references, strict=True):
        if reference.first_error is not None and not grader.grade(group.problem, rollout).correct:
            return rollout.step_texts, reference.first_error
    return (), 0


def _written(group: Group, lines: Lines, chains: Chains) -> Rollout | None:
    if (draft := demonstration(chains.prompter, group.problem, chains.steps, lines)) is None:
        return None
    return cut_steps(draft, chains.prompter.tokenizer, chains.steps, chains.prompter.opens_thought(group.prompt_ids))


def _first_difference(original: Rollout, hack: Rollout) -> int | None:
    pairs = zip(original.steps, hack.steps, strict=False)
    return next((index for index, (own, other) in enumerate(pairs) if own.ids != other.ids), None)


def grpo_by_step(group: Sequence[ScoredRollout]) -> list[list[float]]:
    """The attempts at each step are a group of GRPO's."""
    advantages = [[0.0] * len(member.scores) for member in group]
    for places in zip_longest(*(member.rollout.scorable for member in group)):
        attempts = [(index, step) for index, step in enumerate(places) if step is not None]
        scores = [group[index].scores[step] or 0.0 for index, step in attempts]
        for (index, step), value in zip(attempts, standardise(scores, 0), strict=True):
            advantages[index][step] = value
    return advantages


class ExpertLikeness(StepReward):
    """Training compares attempts at a step after a gold prefix. Here a rollout's nth step is its attempt at the nth."""

    name, credit = "expert_step", staticmethod(grpo_by_step)

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [
            list(map(likeness, rollout.step_texts, chain(group.problem.reference.solution, repeat(""))))
            for group in groups
            for rollout in group.rollouts
        ]


class _HeadInputs(StepHead):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden.float()


def fit_sprm(
    policy: PreTrainedModel, chains: Chains, groups: Sequence[Group], grader: Grader, settings: SprmSettings
) -> SelfPRM:
    """In training the head would learn as the policy does. Here it is fitted beforehand, on the frozen policy."""
    outcomes = [
        (as_row(group, rollout), grader.grade(group.problem, rollout).correct)
        for group in groups
        for rollout in group.rollouts
        if rollout.scorable
    ]
    head = StepHead(policy.config.get_text_config().hidden_size, settings.dropout).to(policy.device)
    if outcomes:
        reader = SelfPRM(policy, _HeadInputs(1), chains.prompter, chains.steps)
        states = reader.head_outputs([row for row, _ in outcomes])
        _fit(head, [states[row] for row, _ in outcomes], [right for _, right in outcomes], settings)
    return SelfPRM(policy, head, chains.prompter, chains.steps)


def _fit(head: StepHead, states: list[Tensor], outcomes: list[bool], settings: SprmSettings) -> None:
    """`states` holds (steps, width) for each rollout."""
    inputs, sizes = torch.cat(states), list(map(len, states))
    targets = inputs.new_tensor([right for right, size in zip(outcomes, sizes, strict=True) for _ in range(size)])
    optimizer = torch.optim.AdamW(head.parameters(), _SPRM_LEARNING_RATE)
    for update in range(_SPRM_UPDATES):
        logits = head(inputs)
        scores = [own.tolist() for own in logits.detach().sigmoid().split(sizes)]
        by_rollout = step_weights(list(zip(scores, outcomes, strict=True)), settings.balance, update < settings.warmup)
        weights = inputs.new_tensor([weight for own in by_rollout for weight in own])
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum").backward()
        optimizer.step()
