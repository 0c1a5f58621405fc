"""The nouns that the rest of the package shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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
