"""What a search grows, and what it hands back."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from itertools import takewhile
from operator import eq
from typing import Any, Literal

from rlprm.scorers.totals import Total, total_score
from rlprm.types import Passage, Verdict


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
        return len(list(takewhile(bool, map(eq, self.texts, other.texts))))

    def total(self, rule: Total) -> float | None:
        return total_score(Verdict(tuple(step.score for step in self.steps), trajectory=self.trajectory), rule)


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
