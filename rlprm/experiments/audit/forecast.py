"""What a signal would gain over outcome rewards. It reads only outcomes and scores, so it needs no step labels."""

from collections.abc import Sequence
from statistics import fmean

from rlprm.credit.blame import MOST_PENALTY, Blame, Trust, penalty_for
from rlprm.credit.survivor import Survivor
from rlprm.experience.advantages import agreements
from rlprm.rewards.manager import ScoredGroup
from rlprm.rollout.trees import TreeSettings

_FOR_TRUST, _FOR_CONTRASTS = 0.4, 0.22
"""Shares of the policy's errors, fitted to the toy chains of 2 and 8 steps in benchmarks/credit.py."""


def forecast(groups: Sequence[ScoredGroup], plain: Sequence[ScoredGroup], tree: TreeSettings | None) -> float | None:
    """The gain in accuracy at equal sampled tokens; None for a kind of signal that the fit did not cover.

    `plain` are independent rollouts of the same problems. A PRM gains as far as it predicts outcomes and solutions are
    long. Trees gain as far as they find more groups with both right and wrong answers for their tokens.
    """
    prms = [each.name for each in groups[0].rewards if isinstance(each.rule, Blame | Survivor)]
    searches = tree is not None and tree.choose == "untried" and tree.until_solved
    if not prms and not searches:
        return None
    steps = fmean(len(rollout.scorable) for scored in plain for rollout in scored.group.rollouts)
    trust = max((Trust().update(agreements(groups, name)).share for name in prms), default=0.0)
    more_contrasts = _contrasts_a_token(groups) / _contrasts_a_token(plain) - 1 if searches else 0.0
    share = _FOR_TRUST * trust**2 * penalty_for(steps) / MOST_PENALTY + _FOR_CONTRASTS * more_contrasts
    return min(share, 1.0) * fmean(not correct for scored in plain for correct in scored.outcomes)


def _contrasts_a_token(groups: Sequence[ScoredGroup]) -> float:
    """Half a group is added, since a weak policy may have none."""
    contrasts = sum(len(set(scored.outcomes)) > 1 for scored in groups) + 0.5
    return contrasts / sum(rollout.sampled_tokens for scored in groups for rollout in scored.group.rollouts)
