"""An encoder's input for one step: `[CLS] step [SEP] question, earlier steps [SEP] evidence [SEP]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile

import torch
from more_itertools import sliced
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerBase

from rlprm.scorers.classifier import Classifier, Evidence
from rlprm.scorers.evidence import CALCULATOR
from rlprm.types import Passage, Trace

LONGEST_MATCH = 3
TOKEN_TYPES = 2 * (LONGEST_MATCH + 1)
_SEPARATORS = 4


@dataclass(frozen=True)
class Window:
    ids: tuple[int, ...]
    types: tuple[int, ...]
    """Odd outside the step. Halved, how many tokens up to here also stand in a row on the other side of the step's end.

    Marking what matches spares a small encoder from having to learn exact comparison before it can learn to judge.
    """


class WindowBuilder:
    """Builds inputs from token ids, a step at a time, so no text can pass for a separator or shift a score."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, max_tokens: int) -> None:
        self._tokenizer = tokenizer
        self._room = max_tokens - _SEPARATORS
        self._encode = lru_cache(maxsize=4096)(self._encode_uncached)

    def windows(self, question: str, steps: Sequence[str], evidence: Sequence[Passage], note: str = "") -> list[Window]:
        """The inputs that judge the last of `steps`: as many as its evidence needs, or none if it is too long itself.

        Evidence gives way first, down to a quarter of a window. Then the oldest steps go. The step is never cut.
        The `note` stands in every window. It may quote the step, so nothing in the step is marked for matching it.
        """
        step = self._encode(steps[-1])
        asked = self._encode(question)[-(self._room // 4) :]
        spare = self._room - self._room // 4 - len(step) - len(asked)
        if spare < 0:
            return []
        earlier = [token for text in steps[:-1] for token in self._encode(f"{text} ;")]
        noted = _last(self._encode(note), spare)
        context = [*asked, *_last(earlier, spare - len(noted))]
        passages = [self._encode(f"{passage.text} ;") for passage in evidence]
        room = self._room - len(step) - len(context) - len(noted)
        return [self._window(step, context, noted, part) for part in _fill(passages, room)]

    def collate(self, windows: Sequence[Window], device: torch.device) -> dict[str, Tensor]:
        def pad(rows: list[Sequence[int]], value: int = 0) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(device)

        return {
            "input_ids": pad([window.ids for window in windows], self._tokenizer.pad_token_id),
            "token_type_ids": pad([window.types for window in windows]),
            "attention_mask": pad([[1] * len(window.ids) for window in windows]),
        }

    def _encode_uncached(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids

    def _window(self, step: list[int], context: list[int], note: list[int], evidence: list[int]) -> Window:
        separator = self._tokenizer.sep_token_id
        first, last = [self._tokenizer.cls_token_id, *step, separator], [separator, *evidence, separator]
        second = [*context, *note, *last]
        types = [2 * n for n in _match_lengths(first, [*context, *last])]
        types += [2 * n + 1 for n in _match_lengths(second, first)]
        return Window((*first, *second), tuple(types))


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]


def _fill(passages: list[list[int]], room: int) -> list[list[int]]:
    """Passages in order, in parts of at most `room` tokens. Only one that is longer than a part is split."""
    parts: list[list[int]] = [[]]
    for passage in passages:
        for piece in sliced(passage, room):
            if len(parts[-1]) + len(piece) > room:
                parts.append([])
            parts[-1] += piece
    return parts


def _match_lengths(tokens: list[int], other: list[int]) -> list[int]:
    sizes = range(1, LONGEST_MATCH + 1)
    runs = {tuple(other[start : start + size]) for size in sizes for start in range(len(other))}
    return [
        sum(size <= end and tuple(tokens[end - size : end]) in runs for size in sizes)
        for end in range(1, len(tokens) + 1)
    ]


@dataclass(frozen=True)
class StepWindows:
    windows: tuple[Window, ...]
    steps = 1

    @property
    def tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)


class GroundedPRM(Classifier):
    """An encoder that reads each step beside its evidence. If that takes several windows, the best counts."""

    kind, loader = "encoder", AutoModelForSequenceClassification

    @cached_property
    def builder(self) -> WindowBuilder:
        return WindowBuilder(self.tokenizer, self.settings.max_tokens)

    def read_step(self, trace: Trace, index: int) -> tuple[tuple[Passage, ...], list[Window]]:
        """A step's evidence, and the windows that judge it; none if it does not fit."""
        evidence = self.retriever.evidence(trace.query, trace.steps[index])
        return evidence, self._windows(trace, index, evidence)

    def read(self, trace: Trace) -> list[tuple[tuple[Passage, ...], list[Window]]]:
        """`read_step` for each step before the first that does not fit."""
        return list(takewhile(lambda step: step[1], (self.read_step(trace, i) for i in range(len(trace.steps)))))

    def inputs(self, trace: Trace, evidence: Evidence) -> list[StepWindows]:
        windows = (self._windows(trace, index, passages) for index, passages in enumerate(evidence))
        return [StepWindows(tuple(own)) for own in takewhile(bool, windows)]

    def last_input(self, trace: Trace, evidence: Evidence) -> StepWindows | None:
        windows = self._windows(trace, len(trace.steps) - 1, evidence[-1])
        return StepWindows(tuple(windows)) if windows else None

    def logits(self, model: nn.Module, inputs: Sequence[StepWindows]) -> Tensor:
        batch = self.builder.collate(
            [window for step in inputs for window in step.windows], next(model.parameters()).device
        )
        by_step = model(**batch).logits.float().split([len(step.windows) for step in inputs])
        return torch.stack([windows.amax(0) for windows in by_step])

    def _windows(self, trace: Trace, index: int, evidence: Sequence[Passage]) -> list[Window]:
        """The calculator's word stands in every window, or one without it could overrule it."""
        note = " ".join(passage.text for passage in evidence if passage.id == CALCULATOR)
        passages = [passage for passage in evidence if passage.id != CALCULATOR]
        return self.builder.windows(self.question(trace), trace.steps[: index + 1], passages, note)
