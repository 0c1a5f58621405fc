"""The grounded PRM: an encoder that judges each step beside the passages retrieved for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from rlprm.scorers.classifier import Classifier, Evidence
from rlprm.scorers.evidence import CALCULATOR
from rlprm.scorers.windows import Window, WindowBuilder
from rlprm.types import Passage, Trace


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
