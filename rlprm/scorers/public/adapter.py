"""Scoring with a published PRM."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForCausalLM

from rlprm.errors import UserError
from rlprm.models.heads import backbone_of
from rlprm.models.loading import load_tokenizer
from rlprm.models.placement import Placement, by_size
from rlprm.scorers.causal import Row
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.scorers.public.heads import head_in_checkpoint
from rlprm.scorers.public.layouts import LAYOUTS
from rlprm.settings import Settings
from rlprm.types import Passage, Query, Trace, Verdict

_KEPT_FOR_THE_TRACE = 1024


class PublicSettings(Settings):
    layout: Literal["qwen_math", "math_shepherd", "rlhflow", "skywork", "med_prm", "fin_prm"]
    model: str = Field(min_length=1)
    system: str | None = None
    """For qwen_math and med_prm. The default is our wording; give the model card's to match its figures."""
    max_tokens: int = Field(default=4096, ge=32)
    documents: int = Field(default=8, ge=0)
    """For med_prm: how many passages are retrieved for a trace."""
    trust_remote_code: bool = False
    """Run Python from the model's repository. No layout here needs it."""


class PublicPRM:
    def __init__(
        self, settings: PublicSettings, knowledge: Sequence[Passage] = (), placement: Placement | None = None
    ) -> None:
        self.settings, self._placement = settings, placement or Placement()
        self.prefix_only = not (knowledge and settings.layout == "med_prm")  # its query is the whole trace
        self._knowledge = Retriever(knowledge, EvidenceSettings()).knowledge
        self.layout = LAYOUTS[settings.layout](
            load_tokenizer(settings.model, settings.trust_remote_code), settings.system
        )

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        documents = list(map(self._documents, traces))
        rows = [self.row(trace, found) for trace, found in zip(traces, documents, strict=True)]
        scores: dict[Row, list[float]] = {}
        for batch in by_size((row for row in rows if row.markers), lambda row: row.tokens, self._placement.budget()):
            scores.update(zip(batch, self._read(batch), strict=True))
        verdicts = []
        for trace, found, row in zip(traces, documents, rows, strict=True):
            size = len(trace.steps)
            own = [*scores.get(row, ()), *[None] * (size + 1)]
            verdicts.append(Verdict(tuple(own[:size]), (found,) * size if found else (), own[size], tokens=row.tokens))
        return verdicts

    def row(self, trace: Trace, documents: Sequence[Passage] = ()) -> Row:
        """Cut at the limit, so that the steps past it get no score."""
        query, clean = trace.query, self.layout.as_text
        question = clean("\n\n".join(filter(None, [query.context, query.question])))
        safe = Query(question, options={clean(letter): clean(text) for letter, text in query.options.items()})
        cited = [clean(passage.text) for passage in documents]
        ids, markers = self.layout.build(Trace(safe, tuple(map(clean, trace.steps))), cited)
        if len(markers) != len(trace.steps) + (self.settings.layout == "fin_prm"):
            raise UserError(
                f"{self.settings.model}: {len(trace.steps)} steps gave {len(markers)} markers. Check that this model "
                f"has the layout '{self.settings.layout}'."
            )
        kept = tuple(marker for marker in markers if marker < self.settings.max_tokens)
        return Row(tuple(ids[: kept[-1] + 1] if kept else ()), kept)

    def _documents(self, trace: Trace) -> tuple[Passage, ...]:
        """In rank order, until the next would leave too little room for the trace."""
        if self.prefix_only:
            return ()
        text = " ".join([trace.query.asked, *trace.steps])
        needed = len(self.layout.encode(f"{trace.query.context} {text}")) + 2 * len(trace.steps) + 128
        room, found = self.settings.max_tokens - max(_KEPT_FOR_THE_TRACE, needed), []
        for passage in self._knowledge.search(text, self.settings.documents, trace.query.document):
            if (room := room - len(self.layout.encode(f"Document 10: {passage.text}\n\n"))) < 0:
                break
            found.append(passage)
        return tuple(found)

    @torch.inference_mode()
    def _read(self, rows: Sequence[Row]) -> list[list[float]]:
        backbone, head = self._network
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True).to(backbone.device)
        hidden = backbone(input_ids=ids, use_cache=False)[0]  # padding is on the right, where no real token sees it
        return [head(own[list(row.markers)]).tolist() for own, row in zip(hidden, rows, strict=True)]

    @cached_property
    def _network(self) -> tuple[Any, Callable[[Tensor], Tensor]]:
        """The backbone, and a map from its hidden states to probabilities."""
        settings, words = self.settings, self.layout.words
        loader = AutoModelForCausalLM if words else AutoModel
        model = self._placement.load(loader, settings.model, trust_remote_code=settings.trust_remote_code)
        if words:
            bad_and_good = [self.layout.encode(word)[-1] for word in reversed(words)]
            return backbone_of(model), lambda h: _probability(model.get_output_embeddings()(h)[:, bad_and_good])
        head = head_in_checkpoint(settings.model).to(model.device)
        return backbone_of(model), lambda hidden: _probability(head(hidden.float()))


def _probability(logits: Tensor) -> Tensor:
    return logits.float().softmax(-1)[:, 1] if logits.size(1) == 2 else logits.float().sigmoid()[:, 0]
