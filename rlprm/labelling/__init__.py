"""Step labels for training PRMs. Labellers, unlike scorers, may read the reference."""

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
        group = group.seen_by(rollout)
        return cls(group.problem, rollout.step_texts, correct, replace(group, rollouts=(rollout,)))

    @property
    def trace(self) -> Trace:
        return Trace(self.problem.query, self.steps)

    def labelled(self, labels: Sequence[bool | None], **fields: Any) -> LabelledTrace:
        return LabelledTrace(self.trace, tuple(labels), (None,) * len(self.steps), outcome=self.correct, **fields)

    def dropped(self, reason: str) -> LabelledTrace:
        """With no label, so that it is neither trained on nor lost."""
        unknown = (None,) * len(self.steps)
        return LabelledTrace(self.trace, unknown, unknown, about={"dropped": reason})


def with_first_error(trace: Trace, position: int | None, error: str | None = None, **fields: Any) -> LabelledTrace:
    """Labelled right before its first error, if it has one. `error` is that one's type."""
    is_sound = [index != position for index in range(len(trace.steps))]
    errors = tuple(None if sound else error for sound in is_sound)
    return LabelledTrace(trace, tuple(up_to_first_error(is_sound)), errors, **fields)


def up_to_first_error(labels: Sequence[bool | None]) -> list[bool | None]:
    """Later steps build on the error, so nothing is known of them."""
    end = labels.index(False) + 1 if False in labels else len(labels)
    return [*labels[:end], *[None] * (len(labels) - end)]


def about_problem(problem: Problem) -> dict[str, Any]:
    """What a label records of its problem."""
    domain = problem.columns.get("domain") or problem.reference.truth.get("task")
    return {"problem": problem.id, **({"domain": str(domain)} if domain else {})}
