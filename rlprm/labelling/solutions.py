"""What a labeller is given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rlprm.types import Group, LabelledTrace, Problem, Rollout, Trace


@dataclass(frozen=True)
class Solution:
    """A worked answer to a problem whose gold answer is known."""

    problem: Problem
    steps: tuple[str, ...]
    correct: bool
    sampled: Group | None = None
    """With this solution's rollout alone, if a policy wrote it. Completions then go on from its very tokens."""

    @classmethod
    def of(cls, group: Group, rollout: Rollout, correct: bool) -> "Solution":
        return cls(group.problem, rollout.step_texts, correct, replace(group, rollouts=(rollout,)))

    @property
    def trace(self) -> Trace:
        return Trace(self.problem.query, self.steps)

    def labelled(self, labels: Sequence[bool | None], **fields: Any) -> LabelledTrace:
        errors = tuple(fields.pop("errors", [None] * len(self.steps)))
        return LabelledTrace(self.trace, tuple(labels), errors, outcome=self.correct, **fields)

    def dropped(self, reason: str) -> LabelledTrace:
        """With no label, so that it is neither trained on nor lost."""
        unknown = (None,) * len(self.steps)
        return LabelledTrace(self.trace, unknown, unknown, about={"dropped": reason})


def up_to_first_error(labels: Sequence[bool | None]) -> list[bool | None]:
    """Later steps build on the error, so nothing is known of them."""
    end = labels.index(False) + 1 if False in labels else len(labels)
    return [*labels[:end], *[None] * (len(labels) - end)]


def about_problem(problem: Problem) -> dict[str, Any]:
    """What a label records of its problem."""
    domain = problem.columns.get("domain") or problem.reference.truth.get("task")
    return {"problem": problem.id, **({"domain": str(domain)} if domain else {})}
