"""SPRM (MetaStone-S1): a step scorer that is a head on the policy itself."""

import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, PreTrainedModel

from rlprm.errors import UserError
from rlprm.models.heads import StepHead, backbone_of
from rlprm.models.loading import Placement, by_size, load_tokenizer
from rlprm.models.packing import BACKEND, Pack
from rlprm.models.patching import evaluating
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.scorers.base import geometric_mean
from rlprm.scorers.classifier import MarkedTokens
from rlprm.types import Problem, Reference, Trace, Verdict

FILE, FORMAT = "sprm.safetensors", "1"


class SelfPRM:
    """A step is scored just before its last token, which is its separator or the end of the turn."""

    prefix_only = True

    def __init__(self, policy: PreTrainedModel, head: StepHead, prompter: Prompter, steps: StepSettings) -> None:
        self.head, self._backbone, self._prompter, self._steps = head, backbone_of(policy), prompter, steps
        self.placement = Placement()

    @classmethod
    def load(cls, folder: Path, placement: Placement) -> Self:
        """From a policy that was trained with the `sprm` reward, such as a run's final/."""
        with safe_open(folder / FILE, "pt") as stored:
            noted = stored.metadata() or {}
        if noted.get("rlprm_format") != FORMAT:
            raise UserError(f"{folder / FILE} is of a format that this release cannot read. Upgrade rlprm.")
        policy = placement.load(AutoModelForCausalLM, str(folder))
        head = StepHead(policy.config.get_text_config().hidden_size).to(policy.device)
        head.load_state_dict(load_file(folder / FILE))
        prompter = Prompter(load_tokenizer(str(folder)), *json.loads(noted["prompting"]))
        scorer = cls(policy, head, prompter, StepSettings.model_validate_json(noted["steps"]))
        scorer.placement = placement
        return scorer

    def metadata(self) -> dict[str, str]:
        prompting = json.dumps([self._prompter.system, self._prompter.template_options])
        return {"rlprm_format": FORMAT, "prompting": prompting, "steps": self._steps.model_dump_json()}

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        rows = list(map(self._row, traces))
        verdicts = self.score_rows(rows)
        return [
            verdict if len(row.markers) == len(trace.steps) else Verdict(_padded(verdict.scores, len(trace.steps)))
            for trace, row, verdict in zip(traces, rows, verdicts, strict=True)
        ]

    def score_rows(self, rows: Sequence[MarkedTokens]) -> list[Verdict]:
        logits = self.head_outputs(rows)
        found = [logits[row].sigmoid().tolist() if row.markers else [] for row in rows]
        return [
            Verdict(tuple(own), trajectory=geometric_mean(own), tokens=row.tokens)
            for row, own in zip(rows, found, strict=True)
        ]

    def head_outputs(self, rows: Sequence[MarkedTokens]) -> dict[MarkedTokens, torch.Tensor]:
        """At the markers of each row that has any."""
        batches = by_size((row for row in rows if row.markers), lambda row: row.tokens, self.placement.budget())
        return {row: found for batch in batches for row, found in zip(batch, self._read(batch), strict=True)}

    def _row(self, trace: Trace) -> MarkedTokens:
        prompter, limit = self._prompter, getattr(self._backbone.config, "max_position_embeddings", 2**20)
        prompt = prompter.encode(prompter.prompt(Problem("", trace.query, Reference(""))))
        separator = prompter.encode_text(self._steps.separator)
        steps = [(*prompter.encode_text(step), *separator) for step in trace.steps]
        ends = list(accumulate(map(len, steps), initial=len(prompt)))[1:]
        return MarkedTokens(sum(steps, prompt)[:limit], tuple(end - 2 for end in ends if end <= limit))

    @torch.no_grad()
    def _read(self, rows: Sequence[MarkedTokens]) -> list[torch.Tensor]:
        device = self._backbone.device
        with evaluating(self.head), evaluating(self._backbone), self.head.watching(self._backbone) as seen:
            if self._backbone.config._attn_implementation == BACKEND:
                pack = Pack([row.ids for row in rows], device)
                self._backbone(**pack.model_inputs())
                logits = [seen[0][0, path] for path in pack.paths]
            else:
                ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
                self._backbone(input_ids=ids.to(device), use_cache=False)
                logits = list(seen[0])
        return [own[list(row.markers)] for own, row in zip(logits, rows, strict=True)]


def _padded(scores: Sequence[float | None], size: int) -> tuple[float | None, ...]:
    return (*scores, *[None] * (size - len(scores)))
