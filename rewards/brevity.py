"""An example plug-in. Add it to a recipe with `- {use: "brevity.py:Brevity", weight: 0.1, options: {budget: 64}}`."""

from collections.abc import Sequence

import rlprm


class Brevity(rlprm.Reward):
    """0 for a rollout within its budget of tokens, falling to -1 at twice the budget."""

    def __init__(self, budget: int = 64) -> None:
        self.budget = budget

    def score(self, groups: Sequence[rlprm.Group]) -> list[float]:
        overruns = (sum(rollout.policy_mask) / self.budget - 1 for group in groups for rollout in group.rollouts)
        return [-min(max(overrun, 0.0), 1.0) for overrun in overruns]
