"""Cutting sampled tokens into steps."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Literal, Self, cast, get_args

from pydantic import Field, PlainSerializer, model_validator
from transformers import PreTrainedTokenizerBase

from rlprm.errors import UserError
from rlprm.plugins import load_plugin, name_of
from rlprm.rollout.backend import Continuation, Finish
from rlprm.settings import Settings
from rlprm.tasks.layout import Boundary, has_words, step_ends
from rlprm.types import Call, Role, Rollout, Step

Splitter = Callable[[str], Sequence[str]]

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

_STEP_NUMBER = re.compile(r"^[ \t#*]*Step \d+[:.)* ]*", re.IGNORECASE)
_MOST_PENDING = 64  # tokens; past this, a run of invalid bytes is given up on, which keeps decoding linear


class StepSettings(Settings):
    """How completions are cut into steps."""

    split: str | Annotated[Splitter, PlainSerializer(name_of, return_type=str)] = "line"
    """`line`, `blank_line`, `numbered` (before "Step N"), or a function from a text to its steps: `file.py:name`."""
    min_tokens: int = Field(default=3, gt=0)
    """A shorter step joins its neighbour."""
    max_tokens: int = Field(default=256, gt=0)
    """A longer step is cut into even parts."""
    thinking: Literal["score", "skip"] = "score"
    """Whether step rewards see the steps inside `<think>`."""

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.max_tokens < 2 * self.min_tokens:
            raise ValueError("max_tokens must be at least twice min_tokens, so that a long step can be cut in two")
        return self

    @property
    def has_own_splitter(self) -> bool:
        return self.split not in get_args(Boundary)

    @property
    def looks_ahead(self) -> bool:
        """Whether a step is known to have ended only once the next has begun."""
        return self.split not in ("line", "blank_line")

    @cached_property
    def splitter(self) -> Splitter | None:
        """A user's. It is loaded on first use, so that reading saved settings runs no code."""
        if not self.has_own_splitter:
            return None
        split = self.split
        if isinstance(split, str):
            split = load_plugin(split, "step splitter", get_args(Boundary))
        if not callable(split):
            raise UserError(f"steps.split: {self.split} is no function. Name one that maps a text to its steps.")
        return split

    def ends(self, text: str, finished: bool) -> Iterator[int]:
        """Where steps end, in characters."""
        if self.splitter:
            return _ends_between(self.splitter, text)
        return step_ends(text, cast(Boundary, self.split), finished)

    @property
    def separator(self) -> str:
        return "\n\n" if self.split == "blank_line" else "\n"

    def numbered(self, steps: Sequence[str]) -> list[str]:
        """Each step as it must start if it is to be cut from the one before."""
        if self.split != "numbered":
            return list(steps)
        return [f"Step {number}: {step}" for number, step in enumerate(steps, start=1)]

    def begun(self, steps: Sequence[str]) -> str:
        """A completion up to where the step after these would start."""
        return "".join(step + self.separator for step in self.numbered(steps))

    def first_step(self, text: str) -> tuple[str, bool]:
        """What a text's first step says, and whether a boundary follows it."""
        end = next(self.ends(text, finished=False), None)
        first = text[:end].strip()
        return (_STEP_NUMBER.sub("", first) if self.split == "numbered" else first).strip(), end is not None


class Draft:
    """A completion while it grows, turn by turn."""

    def __init__(self, trunk: Sequence[Step] = ()) -> None:
        self.trunk = tuple(trunk)
        """The steps that it takes over from another rollout."""
        self.ids = [token for step in trunk for token in step.ids]
        self.entropies = [0.0] * len(self.ids)
        self.probabilities = [1.0] * len(self.ids)
        self.logprobs = [logprob for step in trunk for logprob in step.logprobs]
        self.calls = [call for step in trunk for call in step.calls]
        self.finish: Finish = "length"

    @property
    def replies(self) -> list[range]:
        """Where the tools' output stands."""
        return list(dict.fromkeys(call.output_tokens for call in self.calls))

    @property
    def spent(self) -> int:
        """How many tokens the policy has written."""
        return len(self.ids) - sum(map(len, self.replies))

    def add(self, continuation: Continuation) -> None:
        self.ids += continuation.ids
        self.entropies += continuation.entropies or [0.0] * len(continuation.ids)
        self.probabilities += continuation.probabilities or [1.0] * len(continuation.ids)
        if self.logprobs or continuation.logprobs:
            self.logprobs += continuation.logprobs or [0.0] * len(continuation.ids)
        self.finish = continuation.finish

    def add_reply(self, ids: list[int], calls: Sequence[Call]) -> None:
        """The draft then counts as cut off, until the policy takes another turn."""
        place = range(len(self.ids), len(self.ids) + len(ids))
        self.calls += [replace(call, output_tokens=place) for call in calls]
        self.add(Continuation(ids))


def cut_steps(
    draft: Draft,
    tokenizer: PreTrainedTokenizerBase,
    settings: StepSettings,
    starts_thinking: bool = False,
    by_turn: bool = False,
) -> Rollout:
    """`starts_thinking` says that the prompt has opened `<think>`. `by_turn` overrules the settings."""
    ids, first = draft.ids, sum(len(step.ids) for step in draft.trunk)
    pieces = [*token_texts(ids[:-1], tokenizer), ""] if draft.finish == "end" else token_texts(ids, tokenizer)
    outline = _without_exchanges(pieces, draft.calls)
    text, offsets = "".join(outline), [0, *accumulate(map(len, outline))]

    def cut_after(character: int) -> int:
        return bisect_left(offsets, character)  # a boundary inside a token moves to the token's end

    if by_turn:
        thought_end, cuts = 0, {reply.stop for reply in draft.replies}
        ends = [end for end in (*cuts, len(ids)) if end > first]
    else:
        thought_length = _thought_length(text, starts_thinking)
        thought_end = cut_after(thought_length) if text[thought_length:].strip() else len(ids) if thought_length else 0
        cuts = set(map(cut_after, settings.ends(text, finished=draft.finish != "length")))
        cuts |= {reply.stop for reply in draft.replies if outline[reply.stop - 1].endswith("\n")}
        middle = max(first, thought_end)
        ends = [
            *_within_limits(first, middle, sorted(cuts), outline, settings),
            *_within_limits(middle, len(ids), sorted(cuts), outline, settings),
        ]
    ends_mid_step = draft.finish == "length" and len(ids) not in cuts

    steps = list(draft.trunk)
    for start, end in pairwise([first, *sorted({_past_exchanges(end, draft.calls) for end in ends})]):
        role: Role = "thought" if end <= thought_end and settings.thinking == "skip" else "step"
        if end == len(ids) and ends_mid_step:
            role = "partial"
        elif not has_words(text[offsets[start] : offsets[end]]):
            role = "markup"
        calls = tuple(call for call in draft.calls if start <= call.tokens.start < end)
        prose = _prose(pieces, start, end, calls) if calls else None
        own = slice(start, end)
        sampled = tuple(draft.logprobs[own]), tuple(draft.probabilities[own])
        steps.append(
            Step(tuple(ids[own]), "".join(pieces[own]), role, sum(draft.entropies[own]), calls, prose, *sampled)
        )

    last_turn = offsets[max((reply.stop for reply in draft.replies), default=0)]
    response = text[last_turn:]
    response = response[_thought_length(response, _is_thinking(text[:last_turn], starts_thinking)) :]
    return Rollout(tuple(steps), response, truncated=draft.finish == "length")


def _ends_between(splitter: Splitter, text: str) -> Iterator[int]:
    """What lies between two steps goes to the first, but for the spaces with which the second one's token may begin."""
    steps, done = splitter(text), 0
    for step in [None] if isinstance(steps, str) or not isinstance(steps, Iterable) else steps:
        if not isinstance(step, str) or (start := text.find(step.strip(), done)) < 0:
            raise UserError(
                f"The step splitter '{name_of(splitter)}' returned {steps!r:.80} for {text!r:.80}. "
                "Return a list of pieces of the text, unchanged and in order."
            )
        if step.strip():
            if done:
                yield len(text[:start].rstrip(" "))
            done = start + len(step.strip())


def _without_exchanges(pieces: list[str], calls: Sequence[Call]) -> list[str]:
    """Calls and replies become filler, so nothing in them can end a step or a thought, or give an answer.

    Only what a chat template puts at the very end of a reply is kept: a line break, or a new `<think>`.
    """
    outline = list(pieces)
    for call in calls:
        start, end = call.tokens.start, call.output_tokens.stop
        exchange = "".join(pieces[start:end])
        ending = THINK_OPEN * exchange.rstrip().endswith(THINK_OPEN) + "\n" * exchange.endswith("\n")
        outline[start:end] = ["x"] * (end - start - 1) + [f"x{ending}"]
    return outline


def _past_exchanges(cut: int, calls: Sequence[Call]) -> int:
    """A call and its reply stay in one step."""
    return next((c.output_tokens.stop for c in calls if c.tokens.start < cut < c.output_tokens.stop), cut)


def _prose(pieces: list[str], start: int, end: int, calls: Sequence[Call]) -> str:
    prose = ""
    for call in calls:
        prose += "".join(pieces[start : call.tokens.start])
        prose += " " * bool(prose[-1:].strip()) + " ".join(f"{call.argument_text} = {call.output}".split())
        start = call.output_tokens.stop
    return prose + "".join(pieces[start:end])


def _is_thinking(text: str, starts_thinking: bool) -> bool:
    text = THINK_OPEN * starts_thinking + text
    return text.rfind(THINK_OPEN) > text.rfind(THINK_CLOSE)


def _thought_length(text: str, starts_thinking: bool) -> int:
    """How many characters at the start are thinking; all of them if it is never closed."""
    if THINK_CLOSE in text:
        return text.rindex(THINK_CLOSE) + len(THINK_CLOSE)
    return len(text) if starts_thinking or THINK_OPEN in text else 0


def _within_limits(start: int, end: int, cuts: list[int], pieces: list[str], settings: StepSettings) -> list[int]:
    """The ends of steps that cover the tokens from start to end, and break at `cuts` as far as their lengths allow."""

    def stands_alone(first: int, last: int) -> bool:
        return last - first >= settings.min_tokens and has_words("".join(pieces[first:last]))

    edges = [start]
    for cut in cuts:
        if start < cut < end and stands_alone(edges[-1], cut):
            edges.append(cut)
    if len(edges) > 1 and not stands_alone(edges[-1], end):
        edges.pop()

    ends: list[int] = []
    for first, last in pairwise([*edges, end]):
        parts = -(-(last - first) // settings.max_tokens)
        ends += [first + (last - first) * (part + 1) // parts for part in range(parts)]
    return ends


def token_texts(ids: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """What each token adds to the text. A character that spans tokens belongs to the last of them."""

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)

    pieces = []
    context = done = 0  # some tokenizers decode a leading space only after another token
    for end in range(1, len(ids) + 1):
        text = decode(context, end)
        if text.endswith("\ufffd") and end < len(ids) and end - done < _MOST_PENDING:
            pieces.append("")
        else:
            pieces.append(text[len(decode(context, done)) :])
            context, done = done, end
    return pieces
