"""The grounded PRM: an encoder that reads `[CLS] step [SEP] question, earlier steps [SEP] evidence [SEP]`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, takewhile

import torch
from more_itertools import constrained_batches, sliced, tail
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from rlprm.models.packing import right_padded
from rlprm.scorers.base import prefixes
from rlprm.scorers.classifier import Classifier, Evidence
from rlprm.scorers.evidence import CALCULATOR
from rlprm.types import Trace

LONGEST_MATCH = 3
TOKEN_TYPES = 2 * (LONGEST_MATCH + 1)
_SEPARATORS = 4


@dataclass(frozen=True)
class Window:
    ids: tuple[int, ...]
    types: tuple[int, ...]
    """2n in the step and 2n + 1 outside it, where the last n tokens also occur together in the other of the two.

    Marking what matches spares a small encoder from having to learn exact comparison before it can learn to judge.
    """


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

    def inputs(self, trace: Trace, evidence: Evidence) -> list[StepWindows]:
        steps = (self.last_input(prefix, evidence[: len(prefix.steps)]) for prefix in prefixes(trace))
        return list(filter(None, takewhile(bool, steps)))

    def last_input(self, trace: Trace, evidence: Evidence) -> StepWindows | None:
        """As many windows as the evidence needs, which gives way first, down to a quarter of a window.

        Then the oldest steps go. The step itself is never cut. The calculator's note stands in every window, or one
        without it could overrule it.
        """
        room = self.settings.max_tokens - _SEPARATORS
        step, asked = self._encode(trace.steps[-1]), self._encode(self.question(trace))[-(room // 4) :]
        spare = room - room // 4 - len(step) - len(asked)
        if spare < 0:
            return None
        note = list(tail(spare, self._encode(" ".join(p.text for p in evidence[-1] if p.id == CALCULATOR))))
        earlier = [token for text in trace.steps[:-1] for token in self._encode(f"{text} ;")]
        context = [*asked, *tail(spare - len(note), earlier)]

        # Only a passage that is longer than a window's room for evidence is split.
        room -= len(step) + len(context) + len(note)
        passages = [self._encode(f"{passage.text} ;") for passage in evidence[-1] if passage.id != CALCULATOR]
        parts = list(constrained_batches((piece for ids in passages for piece in sliced(ids, room)), room))
        return StepWindows(tuple(self._window(step, context, note, [*chain(*part)]) for part in parts or [()]))

    def logits(self, model: nn.Module, inputs: Sequence[StepWindows]) -> Tensor:
        windows, device = [window for step in inputs for window in step.windows], next(model.parameters()).device
        logits = model(
            input_ids=right_padded([window.ids for window in windows], device, self.tokenizer.pad_token_id),
            token_type_ids=right_padded([window.types for window in windows], device),
            attention_mask=right_padded([[1] * len(window.ids) for window in windows], device),
        ).logits.float()
        return torch.stack([own.amax(0) for own in logits.split([len(step.windows) for step in inputs])])

    def _window(self, step: list[int], context: list[int], note: list[int], evidence: list[int]) -> Window:
        """The note may quote the step, so nothing in the step is marked for matching it."""
        separator = self.tokenizer.sep_token_id
        first, last = [self.tokenizer.cls_token_id, *step, separator], [separator, *evidence, separator]
        second = [*context, *note, *last]
        types = [2 * n for n in _match_lengths(first, [*context, *last])]
        types += [2 * n + 1 for n in _match_lengths(second, first)]
        return Window((*first, *second), tuple(types))


def _match_lengths(tokens: list[int], other: list[int]) -> list[int]:
    sizes = range(1, LONGEST_MATCH + 1)
    runs = {tuple(other[start : start + size]) for size in sizes for start in range(len(other))}
    return [
        sum(size <= end and tuple(tokens[end - size : end]) in runs for size in sizes)
        for end in range(1, len(tokens) + 1)
    ]
