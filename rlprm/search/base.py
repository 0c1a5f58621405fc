"""A search's settings, the branches that it grows, and its result."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from math import sqrt
from typing import Any, Literal

from more_itertools import ilen, longest_common_prefix
from pydantic import Field

from rlprm.scorers.base import Aggregation, aggregate_scores
from rlprm.settings import Settings
from rlprm.types import Passage, Verdict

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
    total: Aggregation = "min"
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


@dataclass(frozen=True)
class ScoredStep:
    text: str
    score: float | None = None
    evidence: tuple[Passage, ...] = ()
    critique: str = ""
    searched: bool | None = None
    """Whether an agent looked in its knowledge base."""


@dataclass(frozen=True)
class Branch:
    """A completion so far. Two that say the same are equal, however they were cut into tokens."""

    steps: tuple[ScoredStep, ...] = ()
    state: Literal["open", "finished", "cut"] = "open"
    response: str = ""
    answer: str | None = None
    """Only a finished branch can have one."""
    trajectory: float | None = None
    ids: tuple[int, ...] = field(default=(), compare=False, repr=False)

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(step.text for step in self.steps)

    def steps_shared_with(self, other: "Branch") -> int:
        return ilen(longest_common_prefix([self.texts, other.texts]))

    def total(self, rule: Aggregation) -> float | None:
        return aggregate_scores(Verdict(tuple(step.score for step in self.steps), trajectory=self.trajectory), rule)


@dataclass
class Cost:
    policy_tokens: int = 0
    """Sampled, counting each sample of a step that was sampled twice."""
    scorer_tokens: int = 0
    scored_steps: int = 0
    unscored_steps: int = 0
    """Those that the scorer could not read, or did not answer for."""
    retrievals: int = 0
    """Steps for which an agent searched."""
    seconds: float = 0.0
    """This question's share of its batch's time."""


@dataclass(frozen=True)
class SearchResult:
    """One question's answer by one method, with what it cost."""

    chosen: Branch
    pruned: tuple[Branch, ...]
    """The other samples, or the branches that were dropped on the way."""
    cost: Cost
    out_of_budget: bool

    @property
    def answer(self) -> str | None:
        return self.chosen.answer

    @property
    def steps(self) -> tuple[ScoredStep, ...]:
        return self.chosen.steps

    def to_json(self) -> dict[str, Any]:
        """A pruned branch stands once, with its count, and without the steps that it shares with the chosen one."""
        pruned = []
        for branch, count in Counter(self.pruned).items():
            shared = branch.steps_shared_with(self.chosen)
            steps = [asdict(step) for step in branch.steps[shared:]]
            pruned.append(
                {"shared": shared, "steps": steps, "state": branch.state, "answer": branch.answer, "count": count}
            )
        return {
            "answer": self.answer,
            "response": self.chosen.response,
            "state": self.chosen.state,
            "steps": [asdict(step) for step in self.steps],
            "pruned": pruned,
            "cost": asdict(self.cost),
            "out_of_budget": self.out_of_budget,
        }
