"""PRMs that classify steps: what all backbones have in common, then the causal PRM and the encoder."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from more_itertools import constrained_batches, sliced, tail
from pydantic import Field
from torch import Tensor, nn
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from rlprm.errors import UserError
from rlprm.models.attention import share_if_possible
from rlprm.models.cache import TreeDecoder
from rlprm.models.linears import fast_inference
from rlprm.models.loading import Placement, load_tokenizer
from rlprm.models.packing import Pack, added_lengths, right_padded
from rlprm.scorers.base import LastStepScorer, prefixes
from rlprm.scorers.evidence import CHECKS, EvidenceSettings, Retriever
from rlprm.scorers.saved import Calibration, SavedPrm
from rlprm.settings import Settings
from rlprm.types import Passage, Trace, Verdict

STEP, TRAJECTORY = 0, 1
"""The heads. The second is optional, and is read at a trace's last step."""
LONGEST_MATCH = 3
TOKEN_TYPES = 2 * (LONGEST_MATCH + 1)
_SEPARATORS = 4

Evidence = list[tuple[Passage, ...]]
"""The passages for each step of a trace."""
LastStepReader = Callable[[Sequence[Trace], Sequence[Evidence]], list[Verdict]]
"""A `LastStepScorer` that is given the evidence."""


class ReadingSettings(Settings):
    """What the PRM reads. It is saved with the weights, which were trained on it."""

    max_tokens: int = Field(default=512, ge=32)
    evidence: EvidenceSettings = EvidenceSettings()
    read_options: bool = True
    """Whether a question's options follow it."""


class Classifier(ABC):
    """A step scorer. A step's score depends on the query and the steps up to it, never on later ones."""

    kind: ClassVar[str]
    loader: ClassVar[Any]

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
        # Inputs are built from token ids, a piece at a time, so no text can pass for a separator or shift a score.
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        self._encode = lru_cache(maxsize=4096)(lambda text: tokenizer(text, **options).input_ids)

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
        """Each judges one or more `steps` with so many `tokens`. They end before the first step that does not fit."""

    @abstractmethod
    def logits(self, model: nn.Module, inputs: Sequence[Any]) -> Tensor:
        """(steps, heads), in one pass through `model`, which is this PRM's own and may be wrapped for training."""

    @abstractmethod
    def last_input(self, trace: Trace, evidence: Evidence) -> Any | None:
        """The input that ends with the trace's last step, if that fits."""

    def question(self, trace: Trace) -> str:
        return trace.query.asked if self.settings.read_options else trace.query.question

    def evidence(self, trace: Trace) -> Evidence:
        return self.retriever.for_steps(trace)

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        return self.score_with(traces, [self.evidence(trace) for trace in traces])

    def score_with(self, traces: Sequence[Trace], evidence: Sequence[Evidence]) -> list[Verdict]:
        """`score`, given the passages for each step of each trace."""
        outputs = self._infer(list(map(self.inputs, traces, evidence)))
        return [self._verdict(own, found, tokens) for (own, tokens), found in zip(outputs, evidence, strict=True)]

    def last_step_scorer(self) -> LastStepScorer:
        read, find = self.last_step_reader(), cache(self.retriever.evidence)

        def evidence(trace: Trace) -> Evidence:
            return [find(trace.query, step, trace.steps[:n]) for n, step in enumerate(trace.steps)]

        return lambda traces: read(traces, list(map(evidence, traces)))

    def last_step_reader(self) -> LastStepReader:
        def read(traces: Sequence[Trace], evidence: Sequence[Evidence]) -> list[Verdict]:
            outputs = self._infer([[each] if each else [] for each in map(self.last_input, traces, evidence)])
            paired = zip(outputs, evidence, strict=True)
            return [self._verdict(own[-1:], found[-1:], tokens) for (own, tokens), found in paired]

        return read

    def _infer(self, inputs: Sequence[list[Any]]) -> list[tuple[list[list[float]], int]]:
        """From each trace's inputs to its probabilities, (steps, heads), and the tokens that were computed for it."""
        unpaid: dict[Any, int] = {}

        def probabilities(batch: list[Any]) -> list[list[list[float]]]:
            unpaid.update(zip(batch, self._computed_tokens(batch), strict=True))
            parts = self.logits(self.model, batch).sigmoid().split([each.steps for each in batch])
            return [part.tolist() for part in parts]

        with torch.inference_mode(), fast_inference(self.model.eval()):
            found = self.placement.run_in_batches(probabilities, chain(*inputs))
        return [([row for each in own for row in found[each]], sum(unpaid.pop(e, 0) for e in own)) for own in inputs]

    def _computed_tokens(self, batch: Sequence[Any]) -> list[int]:
        return [each.tokens for each in batch]

    def _verdict(self, outputs: list[list[float]], evidence: Evidence, tokens: int) -> Verdict:
        """`outputs` is (steps, heads), and lacks the steps that did not fit."""
        unread = len(evidence) - len(outputs)
        return Verdict(
            scores=(*(self.calibration(heads[STEP]) for heads in outputs), *[None] * unread),
            evidence=(*evidence[: len(outputs)], *[()] * unread),
            trajectory=outputs[-1][TRAJECTORY] if outputs and not unread and len(outputs[-1]) > TRAJECTORY else None,
            tokens=tokens,
        )


@dataclass(frozen=True)
class MarkedTokens:
    """A causal model's input, and the positions at which its steps are scored."""

    ids: tuple[int, ...]
    markers: tuple[int, ...]

    @property
    def steps(self) -> int:
        return len(self.markers)

    @property
    def tokens(self) -> int:
        return len(self.ids)


def read_markers(
    forward: Callable[..., Tensor], rows: Sequence[MarkedTokens], device: torch.device, packed: bool
) -> list[Tensor]:
    """The output at each row's markers. `forward` maps a model's arguments to (rows, tokens, ...)."""
    if packed:
        pack = Pack([row.ids for row in rows], device)
        places = torch.cat([path[list(row.markers)] for path, row in zip(pack.paths, rows, strict=True)])
        return list(forward(**pack.model_inputs())[0, places].split([row.steps for row in rows]))
    outputs = forward(input_ids=right_padded([row.ids for row in rows], device), use_cache=False)
    return [own[list(row.markers)] for own, row in zip(outputs, rows, strict=True)]


class CausalPRM(Classifier):
    """Scores all steps in one pass over `question, [evidence, step, marker]...`."""

    kind, loader = "causal", AutoModelForTokenClassification

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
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

        def read(traces: Sequence[Trace], evidence: Sequence[Evidence]) -> list[Verdict]:
            nonlocal decoder
            rows = {place: row.ids for place, row in enumerate(map(self.last_input, traces, evidence)) if row}
            verdicts = [self._verdict([], found[-1:], tokens=0) for found in evidence]
            if not (fitting := list(rows.values())):
                return verdicts
            openings = {place: self._opening(traces[place]) for place in rows}
            unpaid: dict[tuple[int, ...], int] = {}
            with torch.inference_mode(), fast_inference(self.model.eval()):
                if decoder is None or not all(map(decoder.continues, fitting)):
                    unpaid = {opening: len(opening) for opening in openings.values()}
                    decoder = TreeDecoder(self.model, list(unpaid), head)
                costs, outputs = decoder.uncached(fitting), decoder.seek(fitting).float().sigmoid().tolist()
            for place, heads, cost in zip(rows, outputs, costs, strict=True):
                verdicts[place] = self._verdict([heads], evidence[place][-1:], cost + unpaid.pop(openings[place], 0))
            return verdicts

        return read

    def logits(self, model: nn.Module, inputs: Sequence[MarkedTokens]) -> Tensor:
        device = next(model.parameters()).device
        by_row = read_markers(lambda **given: model(**given).logits, inputs, device, self.shares_prefixes)
        return torch.cat(by_row).float()

    def _computed_tokens(self, batch: Sequence[MarkedTokens]) -> list[int]:
        return added_lengths([row.ids for row in batch]) if self.shares_prefixes else super()._computed_tokens(batch)

    def _opening(self, trace: Trace) -> tuple[int, ...]:
        start, question = self.tokenizer.bos_token_id, self._encode(f"Question: {self.question(trace)}\n")
        return (*[start] * (start is not None), *question[-self.settings.max_tokens // 2 :])

    def _cited(self, passages: Iterable[Passage]) -> list[int]:
        return [token for passage in passages for token in self._encode(f"\nEvidence: {passage.text}")]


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
    """An encoder of `[CLS] step [SEP] question, earlier steps [SEP] evidence [SEP]`. A step's best window counts."""

    kind, loader = "encoder", AutoModelForSequenceClassification

    def inputs(self, trace: Trace, evidence: Evidence) -> list[StepWindows]:
        steps = (self.last_input(prefix, evidence[: len(prefix.steps)]) for prefix in prefixes(trace))
        return list(filter(None, takewhile(bool, steps)))

    def last_input(self, trace: Trace, evidence: Evidence) -> StepWindows | None:
        """As many windows as the evidence needs, which gives way first, down to a quarter of a window.

        Then the oldest steps go. The step itself is never cut. The notes on its arithmetic and its operands stand in
        every window, or one without them could overrule them.
        """
        room = self.settings.max_tokens - _SEPARATORS
        step, asked = self._encode(trace.steps[-1]), self._encode(self.question(trace))[-(room // 4) :]
        spare = room - room // 4 - len(step) - len(asked)
        if spare < 0:
            return None
        note = list(tail(spare, self._encode(" ".join(p.text for p in evidence[-1] if p.id in CHECKS))))
        earlier = [token for text in trace.steps[:-1] for token in self._encode(f"{text} ;")]
        context = [*asked, *tail(spare - len(note), earlier)]

        # Only a passage that is longer than a window's room for evidence is split.
        room -= len(step) + len(context) + len(note)
        passages = [self._encode(f"{passage.text} ;") for passage in evidence[-1] if passage.id not in CHECKS]
        parts = list(constrained_batches((piece for ids in passages for piece in sliced(ids, room)), room))
        return StepWindows(tuple(self._window(step, context, note, [*chain(*part)]) for part in parts or [()]))

    def logits(self, model: nn.Module, inputs: Sequence[StepWindows]) -> Tensor:
        windows, device = [window for step in inputs for window in step.windows], next(model.parameters()).device
        types = {"token_type_ids": right_padded([window.types for window in windows], device)}
        logits = model(
            **(types if has_token_types(self.model.config) else {}),
            input_ids=right_padded([window.ids for window in windows], device, self.tokenizer.pad_token_id),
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


def has_token_types(config: Any) -> bool:
    """An encoder without them, such as ModernBERT, is not told which tokens match."""
    return bool(getattr(config, "type_vocab_size", 0))


def _match_lengths(tokens: list[int], other: list[int]) -> list[int]:
    sizes = range(1, LONGEST_MATCH + 1)
    runs = {tuple(other[start : start + size]) for size in sizes for start in range(len(other))}
    return [
        sum(size <= end and tuple(tokens[end - size : end]) in runs for size in sizes)
        for end in range(1, len(tokens) + 1)
    ]
