"""A PRM on a causal backbone, which scores all steps in one pass over `question, [evidence, step, marker]...`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification

from rlprm.models.attention import share_if_possible
from rlprm.models.cache import TreeDecoder
from rlprm.models.packing import Pack, added_lengths
from rlprm.scorers.classifier import Classifier, Evidence, LastStepReader, Reading
from rlprm.types import Passage, Trace


@dataclass(frozen=True)
class Row:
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

    def inputs(self, trace: Trace, evidence: Evidence) -> list[Row]:
        """One row, unless it fills up. Then the next holds the earlier steps without their evidence."""
        limit, bare = self.settings.max_tokens, list(self._opening(trace))
        rows: list[Row] = []
        shown: set[Passage] = set()
        for text, passages in zip(trace.steps, evidence, strict=True):
            step = [*self._encode(f"\nStep: {text}"), self.tokenizer.eos_token_id]
            if len(bare) + len(step) > limit:
                break
            ids = (*rows[-1].ids, *self._cited(p for p in passages if p not in shown), *step) if rows else ()
            if rows and len(ids) <= limit:
                rows[-1] = Row(ids, (*rows[-1].markers, len(ids) - 1))
            else:
                cited = self._cited(passages)[: limit - len(bare) - len(step)]
                rows.append(Row((*bare, *cited, *step), (len(bare) + len(cited) + len(step) - 1,)))
                shown.clear()
            shown.update(passages)
            bare += step
        return rows

    def last_input(self, trace: Trace, evidence: Evidence) -> Row | None:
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

    def logits(self, model: nn.Module, inputs: Sequence[Row]) -> Tensor:
        device = next(model.parameters()).device
        if self.shares_prefixes:
            pack = Pack([row.ids for row in inputs], device)
            places = torch.cat([path[list(row.markers)] for path, row in zip(pack.paths, inputs, strict=True)])
            return model(**pack.model_inputs()).logits[0, places].float()
        # Padding is on the right, where no real token sees it.
        ids = pad_sequence([torch.tensor(row.ids) for row in inputs], batch_first=True).to(device)
        logits = model(input_ids=ids, use_cache=False).logits
        return torch.cat([own[list(row.markers)] for own, row in zip(logits, inputs, strict=True)]).float()

    def _computed_tokens(self, batch: Sequence[Row]) -> list[int]:
        return added_lengths([row.ids for row in batch]) if self.shares_prefixes else super()._computed_tokens(batch)

    def _opening(self, trace: Trace) -> tuple[int, ...]:
        start, question = self.tokenizer.bos_token_id, self._encode(f"Question: {self.question(trace)}\n")
        return (*[start] * (start is not None), *question[-self.settings.max_tokens // 2 :])

    def _cited(self, passages: Iterable[Passage]) -> list[int]:
        return [token for passage in passages for token in self._encode(f"\nEvidence: {passage.text}")]
