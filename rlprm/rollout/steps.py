"""Cutting sampled tokens into steps."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Literal, Self

from pydantic import Field, model_validator

from rlprm.rollout.sampling import Continuation
from rlprm.settings import Settings
from rlprm.types import Role, Rollout, Step

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

# A step ends where a match ends.
_BOUNDARIES = {
    "line": re.compile(r"\n(?:[^\S\n]*\n)*"),
    "blank_line": re.compile(r"\n(?:[^\S\n]*\n)+"),
    "numbered": re.compile(r"\n(?=[ \t#*]*Step \d)", re.IGNORECASE),
}
_MOST_PENDING = 64  # tokens; past this, a run of invalid bytes is given up on, which keeps decoding linear


class StepSettings(Settings):
    split: Literal["line", "blank_line", "numbered"] = "line"
    """Where a step ends: at a line break, at a blank line, or before a line that starts "Step N"."""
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


def cut_steps(
    continuation: Continuation,
    decode: Callable[[Sequence[int]], str],
    settings: StepSettings,
    starts_thinking: bool = False,
) -> Rollout:
    """`starts_thinking` says that the prompt has opened `<think>`, as some chat templates do."""
    ids = continuation.ids
    pieces = [*_token_texts(ids[:-1], decode), ""] if continuation.ended else _token_texts(ids, decode)
    text = "".join(pieces)
    offsets = [0, *accumulate(map(len, pieces))]

    def cut_after(character: int) -> int:
        return bisect_left(offsets, character)  # a boundary inside a token moves to the token's end

    thought_length = _thought_length(text, starts_thinking)
    thought_end = cut_after(thought_length) if text[thought_length:].strip() else len(ids) if thought_length else 0
    cuts = [cut_after(match.end()) for match in _BOUNDARIES[settings.split].finditer(text)]
    ends_mid_step = not continuation.ended and len(ids) not in cuts

    steps = []
    for start, end in [
        *_spans(0, thought_end, cuts, pieces, settings),
        *_spans(thought_end, len(ids), cuts, pieces, settings),
    ]:
        role: Role = "thought" if end <= thought_end and settings.thinking == "skip" else "step"
        if end == len(ids) and ends_mid_step:
            role = "partial"
        steps.append(Step(tuple(ids[start:end]), "".join(pieces[start:end]), role))
    return Rollout(tuple(steps), text[thought_length:], not continuation.ended, continuation.entropy)


def _token_texts(ids: Sequence[int], decode: Callable[[Sequence[int]], str]) -> list[str]:
    """What each token adds to the text. A character that spans tokens belongs to the last of them."""
    pieces = []
    context = done = 0  # some tokenizers decode a leading space only after another token
    for end in range(1, len(ids) + 1):
        text = decode(ids[context:end])
        if text.endswith("\ufffd") and end < len(ids) and end - done < _MOST_PENDING:
            pieces.append("")
        else:
            pieces.append(text[len(decode(ids[context:done])) :])
            context, done = done, end
    return pieces


def _thought_length(text: str, starts_thinking: bool) -> int:
    """How many characters at the start are thinking; all of them if it is never closed."""
    if THINK_CLOSE in text:
        return text.rindex(THINK_CLOSE) + len(THINK_CLOSE)
    return len(text) if starts_thinking or THINK_OPEN in text else 0


def _spans(start: int, end: int, cuts: list[int], pieces: list[str], settings: StepSettings) -> list[tuple[int, int]]:
    """Token spans that cover start to end, and break at `cuts` as far as the limits on length allow."""

    def stands_alone(first: int, last: int) -> bool:
        words = "".join(pieces[first:last]).replace(THINK_OPEN, "").replace(THINK_CLOSE, "")
        return last - first >= settings.min_tokens and bool(words.strip())

    edges = [start]
    for cut in cuts:
        if start < cut < end and stands_alone(edges[-1], cut):
            edges.append(cut)
    if len(edges) > 1 and not stands_alone(edges[-1], end):
        edges.pop()

    spans: list[tuple[int, int]] = []
    for first, last in pairwise([*edges, end]):
        parts = -(-(last - first) // settings.max_tokens)
        spans += [
            (first + (last - first) * k // parts, first + (last - first) * (k + 1) // parts) for k in range(parts)
        ]
    return spans
