"""The nouns that the rest of the package shares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

Answer = str | tuple[str, ...]
"""A gold answer as a person would write it ("12.5%", "1.2 million", "B"); a tuple is a set of spans, all required."""

SOLVED, UNSOLVED = "(solved)", "(unsolved)"
"""The answers of an episode that its environment's reward grades. The first stands as its problem's gold answer."""

Split = Literal["train", "validation", "eval"]


@dataclass(frozen=True)
class Query:
    """What the policy is asked. Scorers receive only this, so they cannot see gold."""

    question: str
    context: str = ""
    """The problem's own report. Tables are consecutive lines of cells joined by " | ", headers first."""
    options: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Letter to text, for multiple choice."""
    given: tuple[str, ...] = ()
    """Steps that are taken already, when the policy is asked only for the next."""
    document: str = field(default="", repr=False)  # files of labels are stamped with a digest of the repr
    """The name of the report that the question is about. Evidence is not drawn from other reports."""

    @property
    def asked(self) -> str:
        """The question with its options."""
        return "\n".join([self.question, *(f"{letter}. {text}" for letter, text in self.options.items())])


@dataclass(frozen=True)
class GoldCall:
    """A tool call that a gold derivation makes."""

    tool: str
    argument: str
    result: str
    """The value that it must come to, or text that its output must hold."""
    step: int
    """Which gold step makes it, from 0."""


@dataclass(frozen=True)
class Reference:
    """What is known to be right."""

    answer: Answer
    steps: tuple[str, ...] = ()
    """A gold derivation, one line a step, without the final "Answer: ..." line."""
    truth: Mapping[str, Any] = field(default_factory=dict)
    """JSON data from which a generated problem's steps can be checked exactly."""
    aliases: tuple[str, ...] = ()
    """Other answers that count as right."""
    calls: tuple[GoldCall, ...] = ()

    @property
    def solution(self) -> tuple[str, ...]:
        """The steps, then the line that gives the answer."""
        return (*self.steps, f"Answer: {self.answer if isinstance(self.answer, str) else '; '.join(self.answer)}")


@dataclass(frozen=True)
class Problem:
    """A question, and what is known of its answer."""

    id: str
    query: Query
    reference: Reference
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The row's other columns, which reach reward functions. The column `document` also becomes the query's."""
    file: Path | None = field(default=None, repr=False, compare=False)
    """The file that its context was read from."""

    @classmethod
    def unanswered(cls, query: Query) -> Problem:
        return cls("question", query, Reference(""))

    @property
    def row(self) -> dict[str, Any]:
        """The keywords that users' functions get."""
        query, gold = self.query, self.reference
        row = {"id": self.id, "question": query.question, "context": query.context, "options": dict(query.options)}
        known = {"answer": gold.answer, "steps": list(gold.steps)} if gold.answer not in ("", (), SOLVED) else {}
        return {name: value for name, value in {**row, **known, **self.columns}.items() if name != "prompt"}

    def __post_init__(self) -> None:
        for name, value in self.columns.items():
            if str(name).strip().lower() == "document" and isinstance(value, str | int) and str(value).strip():
                object.__setattr__(self, "query", replace(self.query, document=str(value).strip()))


@dataclass(frozen=True)
class Passage:
    """A retrievable piece of a knowledge base or of a problem's report."""

    id: str
    text: str
    document: str = field(default="", repr=False)  # labels and searches are stamped with a digest of the repr
    """The name of the document that it is from; empty if it holds for all, as a definition does."""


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
    id: str = ""
    outcome: bool | None = None
    """Whether the final answer is right."""
    trajectory: bool | None = None
    """A label for the whole trace, where that is more than its outcome."""
    soft: tuple[float | None, ...] = ()
    """For each step, a probability to train on in place of its label."""
    critiques: tuple[str | None, ...] = ()
    about: Mapping[str, Any] = field(default_factory=dict)
    """JSON data: `domain`, `generator` (the model that wrote it), `method` (how it was labelled), and the like."""

    @property
    def first_error(self) -> int | None:
        return self.labels.index(False) if False in self.labels else None


@dataclass(frozen=True)
class Verdict:
    """A step scorer's judgement of one trace."""

    scores: tuple[float | None, ...]
    """For each step, the probability that it is right; None where the scorer could not read it."""
    evidence: tuple[tuple[Passage, ...], ...] = ()
    """For each step, the passages that the scorer read; empty if it reads none."""
    trajectory: float | None = None
    """The probability that the whole trace is good, from a scorer that has a head for it."""
    critiques: tuple[str, ...] = ()
    """For each step, the scorer's reasoning; empty if it gives none."""
    tokens: int = field(default=0, compare=False)
    """What it cost: tokens read and written, less those that an earlier trace of the batch paid for."""
    searched: tuple[bool, ...] = ()
    """For each step, whether an agent looked in its knowledge base; empty from other scorers."""


Prompt = str | list[dict[str, Any]]
"""Plain text or chat messages, as in TRL."""

Role = Literal["step", "thought", "partial", "markup"]
"""Only a "step" is scored. A "thought" is thinking that is set to be skipped, a "partial" step was cut off, and
"markup" has no words and no step to join, as an empty thought."""


Failure = Literal["malformed", "error", "timeout", "limit"]
"""Why a call has no result. One past the "limit" on turns is not run, and ends its rollout."""


@dataclass(frozen=True)
class Call:
    """A tool call in a rollout."""

    tool: str
    arguments: Mapping[str, Any]
    output: str = ""
    """What the policy was shown: the result, or a short account of the failure."""
    failure: Failure | None = None
    tokens: range = range(0)
    """Where the call stands in its rollout's `ids`."""
    output_tokens: range = range(0)
    """Where the reply to its turn stands. The policy did not write those tokens."""

    @property
    def argument_text(self) -> str:
        return ", ".join(map(str, self.arguments.values()))

    def answered(self, output: str) -> Call:
        return replace(self, output=output)

    def failed(self, failure: Failure, reason: str) -> Call:
        return replace(self, output=f"error: {reason}", failure=failure)


@dataclass(frozen=True)
class Step:
    """A stretch of reasoning, with any calls that it makes and their output."""

    ids: tuple[int, ...]
    """Tokens as they were sampled. The text is decoded from them and never encoded again."""
    text: str
    role: Role = "step"
    entropy: float = 0.0
    """Of the policy at the sampling temperature, summed over tokens."""
    calls: tuple[Call, ...] = ()
    prose: str | None = None
    """In a step with calls, the text with each one written as "argument = output", whatever its markup."""
    logprobs: tuple[float, ...] = ()
    """Of each token as vLLM sampled it, and 0 for tool output. The trainer's own sampler gives none."""
    probabilities: tuple[float, ...] = field(default=(), compare=False, repr=False)
    """With which the trainer's own sampler would draw each token. 1 where it drew none, as for tool output."""

    @property
    def read_as(self) -> str:
        """The text that is scored, with calls written as prose."""
        return (self.prose or self.text).strip()

    @property
    def policy_tokens(self) -> int:
        return len(self.ids) - sum(map(len, {call.output_tokens for call in self.calls}))


@dataclass(frozen=True)
class Fork:
    """Where a branch leaves an earlier rollout of its group."""

    trunk: int
    """That rollout's index."""
    steps: int
    """How many steps the two share; 0 for a fork at the root of the trunk's tree."""


@dataclass(frozen=True, eq=False)
class Episode:
    """What passed between a rollout and its environment. Each of the rollout's steps is then a turn."""

    problem: Problem
    """With what `reset` said, which may differ within a group. So may the prompt."""
    prompt: Prompt
    prompt_ids: tuple[int, ...]
    environment: Any
    """The instance. It is not reset for another rollout while this one is in use."""
    reward: float | None = None
    is_solved: bool = False
    turn_rewards: tuple[float | None, ...] = ()
    fault: str | None = None
    """How the environment failed, if it did."""
    session: Any = field(default=None, repr=False)
    """From which a branch is forked."""


@dataclass(frozen=True)
class Rollout:
    """One sampled completion. Its steps cover its tokens exactly once."""

    steps: tuple[Step, ...]
    response: str
    """The policy's text after any thinking and after the last tool output, where the answer is read."""
    truncated: bool = False
    fork: Fork | None = None
    episode: Episode | None = None

    @property
    def is_lost(self) -> bool:
        """Whether its environment failed. It is then neither right nor wrong, and is not scored or trained on."""
        return bool(self.episode and self.episode.fault)

    @property
    def ids(self) -> list[int]:
        return [token for step in self.steps for token in step.ids]

    @property
    def text(self) -> str:
        return "".join(step.text for step in self.steps)

    @property
    def calls(self) -> list[Call]:
        return [call for step in self.steps for call in step.calls]

    @property
    def policy_mask(self) -> list[bool]:
        """For each token, whether the policy wrote it."""
        observed = {position for call in self.calls for position in call.output_tokens}
        return [position not in observed for position in range(len(self.ids))]

    @property
    def sampled_tokens(self) -> int:
        """What it cost: the policy's tokens after any fork."""
        return sum(step.policy_tokens for step in self.steps[self.fork.steps if self.fork else 0 :])

    @property
    def scorable(self) -> list[int]:
        """Indices of the steps that step rewards score."""
        return [index for index, step in enumerate(self.steps) if step.role == "step" and step.text.strip()]

    @property
    def step_texts(self) -> tuple[str, ...]:
        """The text of each scorable step, with calls written as prose."""
        return tuple(self.steps[index].read_as for index in self.scorable)


@dataclass(frozen=True)
class Group:
    """The rollouts of one problem, which are compared with each other. A group lives on one rank."""

    problem: Problem
    prompt: Prompt
    prompt_ids: tuple[int, ...]
    rollouts: tuple[Rollout, ...]

    def seen_by(self, rollout: Rollout) -> Group:
        """With the problem and the prompt that this rollout was given."""
        own = rollout.episode
        return replace(self, problem=own.problem, prompt=own.prompt, prompt_ids=own.prompt_ids) if own else self

    def as_seen(self) -> Iterator[Group]:
        """In order, the rollouts that are not lost, divided wherever their prompts differ."""
        kept = (rollout for rollout in self.rollouts if not rollout.is_lost)
        for _, alike in groupby(kept, lambda rollout: rollout.episode and rollout.episode.prompt_ids):
            rollouts = tuple(alike)
            yield replace(self.seen_by(rollouts[0]), rollouts=rollouts)
