"""What PRMs that classify steps have in common, whatever their backbone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification, PreTrainedModel, PreTrainedTokenizerBase

from rlprm.errors import UserError
from rlprm.models.cache import TreeDecoder
from rlprm.models.cpu import packed_linears
from rlprm.models.loading import Placement, by_size, load_tokenizer
from rlprm.models.packing import Pack, added_lengths, share_if_possible
from rlprm.scorers.base import LastStepScorer
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.scorers.saved import Calibration, SavedPrm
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

    def follow(self) -> LastStepScorer:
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


@dataclass(frozen=True)
class MarkedTokens:
    ids: tuple[int, ...]
    markers: tuple[int, ...]
    """Where its steps are scored."""

    @property
    def steps(self) -> int:
        return len(self.markers)

    @property
    def tokens(self) -> int:
        return len(self.ids)


class CausalPRM(Classifier):
    """Rows are built from token ids, a piece at a time, so no text can pass for a marker or shift a score."""

    kind, loader = "causal", AutoModelForTokenClassification

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        self._encode = lru_cache(maxsize=4096)(lambda text: self.tokenizer(text, **options).input_ids)
        self.shares_prefixes = share_if_possible(self.model)

    def inputs(self, trace: Trace, evidence: Evidence) -> list[MarkedTokens]:
        """One row, unless it fills up. Then the next holds the earlier steps without their evidence."""
        limit, bare = self.settings.max_tokens, list(self._opening(trace))
        rows: list[MarkedTokens] = []
        shown: set[Passage] = set()
        for text, passages in zip(trace.steps, evidence, strict=True):
            step = [*self._encode(f"\nStep: {text}"), self.tokenizer.eos_token_id]
            if len(bare) + len(step) > limit:
                break
            ids = (*rows[-1].ids, *self._cited(p for p in passages if p not in shown), *step) if rows else ()
            if rows and len(ids) <= limit:
                rows[-1] = MarkedTokens(ids, (*rows[-1].markers, len(ids) - 1))
            else:
                cited = self._cited(passages)[: limit - len(bare) - len(step)]
                rows.append(MarkedTokens((*bare, *cited, *step), (len(bare) + len(cited) + len(step) - 1,)))
                shown.clear()
            shown.update(passages)
            bare += step
        return rows

    def last_input(self, trace: Trace, evidence: Evidence) -> MarkedTokens | None:
        rows = self.inputs(trace, evidence)
        return rows[-1] if sum(row.steps for row in rows) == len(trace.steps) else None

    def last_step_reader(self) -> LastStepReader:
        """It keeps a KV cache while the traces are of the same questions, so that only new tokens are computed."""
        if not self.shares_prefixes:
            return super().last_step_reader()
        head = [layer for layer in self.model.children() if isinstance(layer, nn.Linear)][-1]
        decoder: TreeDecoder | None = None

        def read(traces: Sequence[Trace], evidence: Sequence[Evidence]) -> list[Reading | None]:
            nonlocal decoder
            rows = [self.last_input(trace, found) for trace, found in zip(traces, evidence, strict=True)]
            if not (fitting := [row.ids for row in rows if row]):
                return [None] * len(rows)
            openings = [self._opening(trace) for trace, row in zip(traces, rows, strict=True) if row]
            unpaid: dict[tuple[int, ...], int] = {}
            with self._inferring():
                if decoder is None or not all(map(decoder.continues, fitting)):
                    unpaid = {opening: len(opening) for opening in openings}
                    decoder = TreeDecoder(self.model, list(unpaid), head)
                costs = [n + unpaid.pop(own, 0) for n, own in zip(decoder.uncached(fitting), openings, strict=True)]
                heads = decoder.seek(fitting).float().sigmoid().tolist()
            readings = map(Reading, heads, costs)
            return [next(readings) if row else None for row in rows]

        return read

    def logits(self, model: nn.Module, inputs: Sequence[MarkedTokens]) -> Tensor:
        device = next(model.parameters()).device
        if self.shares_prefixes:
            pack = Pack([row.ids for row in inputs], device)
            places = torch.cat([path[list(row.markers)] for path, row in zip(pack.paths, inputs, strict=True)])
            return model(**pack.model_inputs()).logits[0, places].float()
        # Padding is on the right, where no real token sees it.
        ids = pad_sequence([torch.tensor(row.ids) for row in inputs], batch_first=True).to(device)
        logits = model(input_ids=ids, use_cache=False).logits
        return torch.cat([own[list(row.markers)] for own, row in zip(logits, inputs, strict=True)]).float()

    def _computed_tokens(self, batch: Sequence[MarkedTokens]) -> list[int]:
        return added_lengths([row.ids for row in batch]) if self.shares_prefixes else super()._computed_tokens(batch)

    def _opening(self, trace: Trace) -> tuple[int, ...]:
        start, question = self.tokenizer.bos_token_id, self._encode(f"Question: {self.question(trace)}\n")
        return (*[start] * (start is not None), *question[-self.settings.max_tokens // 2 :])

    def _cited(self, passages: Iterable[Passage]) -> list[int]:
        return [token for passage in passages for token in self._encode(f"\nEvidence: {passage.text}")]
