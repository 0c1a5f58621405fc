"""Whole-rollout rewards from a ranker that reasons."""

from collections.abc import Sequence
from typing import Any, Literal

from rlprm.models.placement import Placement
from rlprm.rewards.base import Reward
from rlprm.scorers.rankers import PairwiseRanker, PointwiseRanker, Ranker
from rlprm.scorers.writers import WriterSettings, make_writer
from rlprm.types import Group


class RankerSettings(WriterSettings):
    form: Literal["pointwise", "all_pairs", "knockout"] = "pointwise"
    placement: Placement = Placement()


class RankerReward(Reward):
    """Has a language model compare each group's rollouts. It sees no gold answer. Keywords are `RankerSettings`."""

    scores_validation = False

    def __init__(self, **options: Any) -> None:
        self.name = "ranker"
        self.settings = settings = RankerSettings(**options)
        writer, votes = make_writer(settings, settings.placement), settings.votes
        self.ranker: Ranker = (
            PointwiseRanker(writer, votes)
            if settings.form == "pointwise"
            else PairwiseRanker(writer, votes, settings.form)
        )

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        contests = [(group.problem.query, ["\n".join(r.step_texts) for r in group.rollouts]) for group in groups]
        return [score for scores in self.ranker.rank(contests) for score in scores]
