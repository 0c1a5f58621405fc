"""The nouns that the rest of the package shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Answer = str | tuple[str, ...]
"""A gold answer as a person would write it ("12.5%", "1.2 million", "B"); a tuple is a set of spans, all required."""


@dataclass(frozen=True)
class Query:
    """What the policy is asked. Scorers receive only this, so they cannot see gold."""

    question: str
    context: str = ""
    """The problem's own report. Tables are consecutive lines of cells joined by " | ", headers first."""
    options: Mapping[str, str] = field(default_factory=dict)
    """Letter to text, for multiple choice."""


@dataclass(frozen=True)
class Reference:
    """What is known to be right."""

    answer: Answer
    steps: tuple[str, ...] = ()
    """A gold derivation, one line a step, without the final "Answer: ..." line."""
    truth: Mapping[str, Any] = field(default_factory=dict)
    """JSON data from which a generated problem's steps can be checked exactly."""

    @property
    def solution(self) -> tuple[str, ...]:
        """The steps, then the line that gives the answer."""
        return (*self.steps, f"Answer: {self.answer if isinstance(self.answer, str) else '; '.join(self.answer)}")


@dataclass(frozen=True)
class Problem:
    id: str
    query: Query
    reference: Reference
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, which reach reward functions."""


@dataclass(frozen=True)
class Passage:
    """A retrievable piece of a knowledge base or of a problem's report."""

    id: str
    text: str


@dataclass(frozen=True)
class Trace:
    """A worked answer as a step scorer sees it."""

    query: Query
    steps: tuple[str, ...]


@dataclass(frozen=True)
class LabelledTrace:
    """A trace with, for each step, whether it is right (None: unknown) and the type of its error, if any."""

    trace: Trace
    labels: tuple[bool | None, ...]
    errors: tuple[str | None, ...]


@dataclass(frozen=True)
class Verdict:
    """A step scorer's judgement of one trace."""

    scores: tuple[float | None, ...]
    """For each step, the probability that it is right; None where the scorer could not read it."""
    evidence: tuple[tuple[Passage, ...], ...] = ()
    """For each step, the passages that the scorer read; empty if it reads none."""


Prompt = str | list[dict[str, Any]]
"""Plain text or chat messages, as in TRL."""

Role = Literal["step", "thought", "partial"]
"""Only a "step" is scored. A "thought" is thinking that is set to be skipped; a "partial" step was cut off."""


@dataclass(frozen=True)
class Step:
    ids: tuple[int, ...]
    """Tokens as they were sampled. The text is decoded from them and never encoded again."""
    text: str
    role: Role = "step"


@dataclass(frozen=True)
class Rollout:
    """One sampled completion. Its steps cover its tokens exactly once."""

    steps: tuple[Step, ...]
    response: str
    """The text after any thinking, where the answer is read."""
    truncated: bool = False
    entropy: float = 0.0
    """Of the policy at the sampling temperature, summed over tokens."""

    @property
    def ids(self) -> list[int]:
        return [token for step in self.steps for token in step.ids]

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @property
    def scorable(self) -> list[int]:
        """Indices of the steps that step rewards score."""
        return [index for index, step in enumerate(self.steps) if step.role == "step" and step.text.strip()]

    @property
    def step_texts(self) -> tuple[str, ...]:
        """The text of each scorable step."""
        return tuple(self.steps[index].text.strip() for index in self.scorable)


@dataclass(frozen=True)
class Group:
    """The rollouts of one problem, which are compared with each other. A group lives on one rank."""

    problem: Problem
    prompt: Prompt
    prompt_ids: tuple[int, ...]
    rollouts: tuple[Rollout, ...]
