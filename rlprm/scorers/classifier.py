"""The grounded PRM: an encoder that judges each step beside the passages retrieved for it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Self

import torch
from pydantic import Field
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.models.cpu import packed_linears
from rlprm.models.loading import bf16_is_fast, explaining_load_errors, load_tokenizer, unsharded
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.scorers.windows import Window, WindowBuilder
from rlprm.settings import Settings
from rlprm.types import Passage, Trace, Verdict

FORMAT = 1
_SETTINGS_FILE, _KNOWLEDGE_FILE = "prm.json", "knowledge.jsonl"
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


class ReadingSettings(Settings):
    """What the PRM reads. It is saved with the weights, which were trained on it."""

    max_tokens: int = Field(default=512, ge=32)
    evidence: EvidenceSettings = EvidenceSettings()


class GroundedPRM:
    """A step scorer. A step's score depends on the query and the steps up to it, never on later ones."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        knowledge: Sequence[Passage],
        settings: ReadingSettings,
    ) -> None:
        self.model, self.tokenizer, self.settings = model, tokenizer, settings
        self.builder = WindowBuilder(tokenizer, settings.max_tokens)
        self._retriever = Retriever(knowledge, settings.evidence)

    @classmethod
    def load(cls, folder: str | Path, knowledge: str | Path | None = None) -> Self:
        """Open a saved PRM, with the knowledge base saved in it unless another is given."""
        folder = Path(folder)
        settings = read_settings(folder)
        knowledge = knowledge or (folder / _KNOWLEDGE_FILE if (folder / _KNOWLEDGE_FILE).exists() else None)
        with explaining_load_errors(str(folder)), unsharded():
            dtype = torch.bfloat16 if bf16_is_fast() else torch.float32
            model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype)
        model.to("cuda" if torch.cuda.is_available() else "cpu")
        return cls(model, load_tokenizer(str(folder)), load_knowledge(knowledge) if knowledge else [], settings)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if passages := self._retriever.knowledge.passages:
            (folder / _KNOWLEDGE_FILE).write_text("".join(json.dumps(asdict(passage)) + "\n" for passage in passages))
        (folder / _SETTINGS_FILE).write_text(json.dumps({"format": FORMAT, **self.settings.model_dump()}, indent=2))

    def read_step(self, trace: Trace, index: int) -> tuple[tuple[Passage, ...], list[Window]]:
        """A step's evidence, and the inputs that judge it; no inputs if it does not fit."""
        evidence = self._retriever.evidence(trace.query, trace.steps[index])
        return evidence, self.builder.windows(trace.query.question, trace.steps[: index + 1], evidence)

    def read(self, trace: Trace) -> list[tuple[tuple[Passage, ...], list[Window]]]:
        """`read_step` for each step before the first that does not fit; later ones may rest on what that one says."""
        return list(takewhile(lambda step: step[1], (self.read_step(trace, i) for i in range(len(trace.steps)))))

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        """A step scores as its best window does: support in any part of the evidence is support."""
        readings = [self.read(trace) for trace in traces]
        scores = self._score_windows({window for steps in readings for _, windows in steps for window in windows})
        verdicts = []
        for trace, steps in zip(traces, readings, strict=True):
            unread = len(trace.steps) - len(steps)
            best = [max(scores[window] for window in windows) for _, windows in steps]
            verdicts.append(Verdict((*best, *[None] * unread), (*(evidence for evidence, _ in steps), *[()] * unread)))
        return verdicts

    def _score_windows(self, windows: set[Window]) -> dict[Window, float]:
        scores: dict[Window, float] = {}
        device = self.model.device
        with torch.inference_mode(), packed_linears(self.model.eval()):
            for batch in _batches(windows, _BATCH_TOKENS[device.type]):
                inputs = self.builder.collate(batch, device)
                scores.update(zip(batch, self.model(**inputs).logits[:, 0].float().sigmoid().tolist(), strict=True))
        return scores


def read_settings(folder: Path) -> ReadingSettings:
    if not (folder / _SETTINGS_FILE).is_file():
        raise UserError(
            f"{folder} is not a PRM: it has no {_SETTINGS_FILE}. A run's summary.json names its PRM's folder."
        )
    saved = json.loads((folder / _SETTINGS_FILE).read_text())
    if (version := saved.pop("format", None)) != FORMAT:
        raise UserError(f"{folder} is a PRM of format {version}, and this release reads {FORMAT}. Upgrade rlprm.")
    return ReadingSettings(**saved)


def _batches(windows: set[Window], budget: int) -> Iterator[list[Window]]:
    """Longest first, so that little is padding."""
    ordered = sorted(windows, key=lambda window: (-len(window.ids), window.ids))
    start = 0
    while start < len(ordered):
        size = max(budget // len(ordered[start].ids), 1)
        yield ordered[start : start + size]
        start += size
