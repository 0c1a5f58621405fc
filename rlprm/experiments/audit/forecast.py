"""What a signal would gain over outcome rewards. It reads only outcomes and scores, so it needs no step labels."""

from collections.abc import Sequence
from itertools import combinations
from math import sqrt
from statistics import fmean

from rlprm.credit.blame import MOST_PENALTY, Blame, Trust, penalty_for
from rlprm.credit.survivor import Survivor
from rlprm.experience.advantages import agreements
from rlprm.rewards.manager import ScoredGroup
from rlprm.rollout.trees import TreeSettings

_FOR_AGREEMENT, _FOR_CONTRASTS = 0.6, 0.3
"""Fitted to the toy tasks that benchmarks/credit_map.py names."""
_LEAST_EARNED = 0.25
"""A few dozen problems cannot tell a smaller share from this."""


def forecast(groups: Sequence[ScoredGroup], plain: Sequence[ScoredGroup], tree: TreeSettings | None) -> float | None:
    """The gain in accuracy at equal sampled tokens; None for a kind of signal that the fit did not cover.

    `plain` are independent rollouts of the same problems. A PRM gains as far as it predicts outcomes, solutions are
    long and answers are wrong. Trees gain as far as their tokens find more groups with both right and wrong answers.
    """
    prms = [each.name for each in groups[0].rewards if isinstance(each.rule, Blame | Survivor)]
    searches = tree is not None and tree.choose == "untried" and tree.until_solved
    if not prms and not searches:
        return None
    steps = fmean(len(rollout.scorable) for scored in plain for rollout in scored.group.rollouts)
    errors = fmean(not correct for scored in plain for correct in scored.outcomes)
    earned = _earned_share(plain, accuracy=1 - errors)
    # Lucky answers hide a PRM's agreement with outcomes, and make contrasts that teach nothing.
    agreement = max((Trust().update(agreements(groups, name)).lower_bound for name in prms), default=0.0) / sqrt(earned)
    more_contrasts = earned * (_contrasts_a_token(groups) / _contrasts_a_token(plain) - 1) if searches else 0.0
    from_prm = _FOR_AGREEMENT * min(agreement, 1.0) * errors * penalty_for(steps) / MOST_PENALTY
    return errors * min(from_prm + _FOR_CONTRASTS * more_contrasts, 1.0)


def _earned_share(groups: Sequence[ScoredGroup], accuracy: float) -> float:
    """The share of right answers that are not luck. A guess is right as often as two problems have the same answer."""
    golds = [scored.group.problem.reference.answer for scored in groups]
    luck = fmean([one == other for one, other in combinations(golds, 2)] or [0])
    return max((accuracy - luck) / (accuracy * (1 - luck)), _LEAST_EARNED) if accuracy > luck else _LEAST_EARNED


def _contrasts_a_token(groups: Sequence[ScoredGroup]) -> float:
    """Half a group is added, since a weak policy may have none."""
    contrasts = sum(len(set(scored.outcomes)) > 1 for scored in groups) + 0.5
    return contrasts / sum(rollout.sampled_tokens for scored in groups for rollout in scored.group.rollouts)
