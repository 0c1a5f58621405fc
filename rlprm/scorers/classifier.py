"""What PRMs that classify steps have in common, whatever their backbone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from rlprm.errors import UserError
from rlprm.models.cpu import packed_linears
from rlprm.models.loading import load_tokenizer
from rlprm.models.placement import Placement, by_size
from rlprm.scorers.calibration import Calibration
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.scorers.following import Follower
from rlprm.scorers.saved import SavedPrm
from rlprm.settings import Settings
from rlprm.types import Passage, Trace, Verdict

STEP, TRAJECTORY = 0, 1
"""The heads. The second is optional, and is read at a trace's last step."""

Evidence = list[tuple[Passage, ...]]


class ReadingSettings(Settings):
    """What the PRM reads. It is saved with the weights, which were trained on it."""

    max_tokens: int = Field(default=512, ge=32)
    evidence: EvidenceSettings = EvidenceSettings()
    read_options: bool = True
    """Whether a question's options follow it."""


class Input(Protocol):
    """What the model reads to judge one or more consecutive steps."""

    @property
    def steps(self) -> int: ...

    @property
    def tokens(self) -> int: ...


@dataclass(frozen=True)
class Reading:
    heads: list[float]
    """Each head's probability at one step."""
    tokens: int


LastStepReader = Callable[[Sequence[Trace], Sequence[Evidence]], list[Reading | None]]
"""Reads the last step of each trace; None if it does not fit."""


class Classifier(ABC):
    """A step scorer. A step's score depends on the query and the steps up to it, never on later ones."""

    kind: ClassVar[str]
    loader: ClassVar[Any]
    prefix_only = True

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        knowledge: Sequence[Passage],
        settings: ReadingSettings,
    ) -> None:
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self.retriever = Retriever(knowledge, settings.evidence)
        self.calibration = Calibration()
        self.placement = Placement()

    @classmethod
    def load(cls, folder: str | Path, knowledge: str | Path | None = None, placement: Placement | None = None) -> Self:
        """Open a saved PRM, with the knowledge base saved in it unless another is given."""
        if (saved := SavedPrm.read(folder)).kind != cls.kind:
            raise UserError(f"{folder} holds a PRM of the kind '{saved.kind}'. Open it with rlprm.load_scorer.")
        return cls.from_saved(saved, knowledge, placement or Placement())

    @classmethod
    def from_saved(cls, saved: SavedPrm, knowledge: str | Path | None, placement: Placement) -> Self:
        settings, passages, folder = saved.settings_as(ReadingSettings), saved.knowledge(knowledge), str(saved.folder)
        prm = cls(placement.load(cls.loader, folder), load_tokenizer(folder), passages, settings)
        prm.calibration, prm.placement = saved.calibration, placement
        return prm

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        saved = SavedPrm(folder, self.kind, self.settings.model_dump(), self.calibration)
        saved.write(self.retriever.knowledge.passages)

    @abstractmethod
    def inputs(self, trace: Trace, evidence: Evidence) -> list[Any]:
        """For the steps before the first that does not fit; later ones may rest on what that one says."""

    @abstractmethod
    def logits(self, model: nn.Module, inputs: Sequence[Any]) -> Tensor:
        """(steps, heads), in one pass through `model`, which is this PRM's own and may be wrapped for training."""

    @abstractmethod
    def last_input(self, trace: Trace, evidence: Evidence) -> Any | None:
        """The input that ends with the trace's last step, if that fits."""

    def question(self, trace: Trace) -> str:
        return trace.query.asked if self.settings.read_options else trace.query.question

    def evidence(self, trace: Trace) -> Evidence:
        return [self.retriever.evidence(trace.query, step) for step in trace.steps]

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        return self.score_with(traces, [self.evidence(trace) for trace in traces])

    def score_with(self, traces: Sequence[Trace], evidence: Sequence[Evidence]) -> list[Verdict]:
        """`score`, given the passages for each step of each trace."""
        readings = [self.inputs(trace, found) for trace, found in zip(traces, evidence, strict=True)]
        with self._inferring():
            outputs, unpaid = self._infer([each for inputs in readings for each in inputs])
        verdicts = []
        for trace, found, inputs in zip(traces, evidence, readings, strict=True):
            heads = [row for each in inputs for row in outputs[each]]
            unread = len(trace.steps) - len(heads)
            verdict = Verdict(
                scores=(*(row[STEP] for row in heads), *[None] * unread),
                evidence=(*found[: len(heads)], *[()] * unread),
                trajectory=heads[-1][TRAJECTORY] if heads and not unread and len(heads[-1]) > TRAJECTORY else None,
                tokens=sum(unpaid.pop(each, 0) for each in inputs),
            )
            verdicts.append(self.calibration.apply(verdict))
        return verdicts

    def follow(self) -> Follower:
        read, find = self.last_step_reader(), cache(self.retriever.evidence)

        def score_last(traces: Sequence[Trace]) -> list[Verdict | None]:
            evidence = [[find(trace.query, step) for step in trace.steps] for trace in traces]
            return [
                self.last_verdict(reading, found[-1])
                for reading, found in zip(read(traces, evidence), evidence, strict=True)
            ]

        return score_last

    def last_step_reader(self) -> LastStepReader:
        return self._read_last

    def last_verdict(self, reading: Reading | None, evidence: tuple[Passage, ...]) -> Verdict:
        if reading is None:
            return Verdict((None,), ((),))
        return Verdict((self.calibration(reading.heads[STEP]),), (evidence,), tokens=reading.tokens)

    def _read_last(self, traces: Sequence[Trace], evidence: Sequence[Evidence]) -> list[Reading | None]:
        inputs = [self.last_input(trace, found) for trace, found in zip(traces, evidence, strict=True)]
        with self._inferring():
            outputs, unpaid = self._infer([each for each in inputs if each])
        return [Reading(outputs[each][-1], unpaid.pop(each, 0)) if each else None for each in inputs]

    @contextmanager
    def _inferring(self) -> Iterator[None]:
        with torch.inference_mode(), packed_linears(self.model.eval()):
            yield

    def _infer(self, inputs: Sequence[Input]) -> tuple[dict[Input, list[list[float]]], dict[Input, int]]:
        """For each input, its probabilities (steps, heads), and the tokens that were computed for it."""
        outputs: dict[Input, list[list[float]]] = {}
        costs: dict[Input, int] = {}
        for batch in by_size(inputs, lambda each: each.tokens, self.placement.budget()):
            parts = self.logits(self.model, batch).sigmoid().split([each.steps for each in batch])
            outputs.update(zip(batch, (part.tolist() for part in parts), strict=True))
            costs.update(zip(batch, self._computed_tokens(batch), strict=True))
        return outputs, costs

    def _computed_tokens(self, batch: Sequence[Any]) -> list[int]:
        return [each.tokens for each in batch]
