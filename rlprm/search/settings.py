"""How to search."""

from math import sqrt
from typing import Literal

from pydantic import Field

from rlprm.scorers.totals import Total
from rlprm.settings import Settings

Method = Literal["greedy", "majority", "best_of_n", "weighted_vote", "reject", "beam", "agent"]

UNSCORED: tuple[Method, ...] = ("greedy", "majority")
STEPWISE: tuple[Method, ...] = ("reject", "beam", "agent")


class Budget(Settings):
    """For each question and method."""

    tokens: int | None = Field(default=None, gt=0)
    """That the policy may sample."""
    seconds: float | None = Field(default=None, gt=0)
    """With this, questions are taken one at a time."""


class SearchSettings(Settings):
    n: int = Field(default=16, gt=0, le=1024)
    """Whole answers to sample; in a beam, candidates for each step; for `reject`, the most attempts at a step."""
    total: Total = "min"
    """How `best_of_n` and `weighted_vote` score a whole answer."""
    width: int | None = Field(default=None, gt=0)
    """Branches that a beam keeps. By default half the root of `n`, which is the paper's 4 at its 64."""
    beam_total: Literal["product", "min", "mean", "geometric_mean", "last", "sum"] = "product"
    accept: float = Field(default=0.5, ge=0, le=1)
    """`reject` keeps a step that scores this much."""
    threshold: float | None = Field(default=None, ge=0, le=1)
    """For `agent`: it searches where its search head says this much. By default, the threshold saved with it."""
    max_steps: int = Field(default=32, gt=0)
    budget: Budget = Budget()

    @property
    def beam_width(self) -> int:
        return min(self.width or max(round(sqrt(self.n) / 2), 1), self.n)
