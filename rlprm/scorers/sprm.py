"""SPRM (MetaStone-S1): a step scorer that is a head on the policy itself."""

import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import torch
from more_itertools import padded
from transformers import AutoModelForCausalLM, PreTrainedModel

from rlprm.models.attention import shares_prefixes
from rlprm.models.heads import StepHead, backbone_of, read_head
from rlprm.models.loading import Placement, evaluating, load_tokenizer
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.scorers.base import geometric_mean
from rlprm.scorers.classifier import MarkedTokens, read_markers
from rlprm.types import Problem, Trace, Verdict

FILE, FORMAT = "sprm.safetensors", "1"


class SelfPRM:
    """A step is scored just before its last token, which is its separator or the end of the turn."""

    def __init__(self, policy: PreTrainedModel, head: StepHead, prompter: Prompter, steps: StepSettings) -> None:
        self.head, self._backbone, self._prompter, self._steps = head, backbone_of(policy), prompter, steps
        self.placement = Placement()

    @classmethod
    def load(cls, folder: Path, placement: Placement) -> Self:
        """From a policy that was trained with the `sprm` reward, such as a run's final/."""
        weights, metadata = read_head(folder / FILE, FORMAT)
        policy = placement.load(AutoModelForCausalLM, str(folder))
        head = StepHead(policy.config.get_text_config().hidden_size).to(policy.device)
        head.load_state_dict(weights)
        prompter = Prompter(load_tokenizer(str(folder)), *json.loads(metadata["prompting"]))
        scorer = cls(policy, head, prompter, StepSettings.model_validate_json(metadata["steps"]))
        scorer.placement = placement
        return scorer

    def metadata(self) -> dict[str, str]:
        prompting = json.dumps([self._prompter.system, self._prompter.template_options])
        return {"rlprm_format": FORMAT, "prompting": prompting, "steps": self._steps.model_dump_json()}

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        """Steps past the model's longest input get no score."""
        verdicts = self.score_rows(list(map(self._row, traces)))
        return [
            own if len(own.scores) == len(trace.steps) else Verdict(tuple(padded(own.scores, n=len(trace.steps))))
            for trace, own in zip(traces, verdicts, strict=True)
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
        device, packed = self._backbone.device, shares_prefixes(self._backbone)
        return self.placement.run_in_batches(lambda batch: read_markers(self._forward, batch, device, packed), rows)

    def _row(self, trace: Trace) -> MarkedTokens:
        prompter, limit = self._prompter, getattr(self._backbone.config, "max_position_embeddings", 2**20)
        prompt = prompter.encode(prompter.prompt(Problem.unanswered(trace.query)))
        separator = prompter.encode_text(self._steps.separator)
        steps = [(*prompter.encode_text(step), *separator) for step in trace.steps]
        ends = list(accumulate(map(len, steps), initial=len(prompt)))[1:]
        return MarkedTokens(sum(steps, prompt)[:limit], tuple(end - 2 for end in ends if end <= limit))

    @torch.no_grad()
    def _forward(self, **inputs: Any) -> torch.Tensor:
        with evaluating(self.head), evaluating(self._backbone), self.head.watching(self._backbone) as seen:
            self._backbone(**inputs)
        return seen[0]
