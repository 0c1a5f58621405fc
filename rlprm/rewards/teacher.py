"""On-policy distillation: a teacher scores each token that the policy has sampled."""

from collections.abc import Sequence
from functools import cached_property
from math import log
from typing import Any

import torch
from pydantic import Field
from transformers import AutoModelForCausalLM, PreTrainedModel

from rlprm.client import Client, EndpointSettings
from rlprm.errors import UserError
from rlprm.models.attention import share_if_possible
from rlprm.models.loading import Placement, load_tokenizer
from rlprm.models.logprobs import token_logprobs
from rlprm.rewards.base import TokenReward, UsesPolicy
from rlprm.rollout.chains import Chains
from rlprm.settings import Settings
from rlprm.types import Group, Rollout

_Row = tuple[Sequence[int], Sequence[int]]
"""A prompt and a completion."""
_LEAST_PROBABILITY = 1e-30


class TeacherSettings(Settings):
    model: str = Field(min_length=1)
    """A hub name, a model's folder or an adapter's; with an `endpoint`, the name that it serves."""
    endpoint: EndpointSettings | None = None
    """It must take token ids at /completions, and `echo` their log-probabilities, as vLLM does."""
    tokenizer: str | None = None
    """Where to load it from, if not `model`. It is only compared with the policy's."""
    placement: Placement = Placement()
    trust_remote_code: bool = False


class TeacherReward(TokenReward, UsesPolicy):
    """A token's log-probability under a teacher, less that under the sampler. Keywords are `TeacherSettings`."""

    def __init__(self, **options: Any) -> None:
        self.name, self.settings = "teacher", TeacherSettings(**options)
        self._client = self.settings.endpoint and Client(self.settings.endpoint)

    def attach(self, policy: PreTrainedModel, chains: Chains, *_: Any) -> None:
        name = self.settings.tokenizer or self.settings.model
        own, policys = load_tokenizer(name, self.settings.trust_remote_code), chains.prompter.tokenizer
        if not policys.get_vocab().items() <= own.get_vocab().items():
            raise UserError(
                f"The teacher {name} has another tokenizer than the policy. Choose one of the policy's family, or "
                "learn from its solutions with `warm_start.sampled.teacher`."
            )

    def score(self, groups: Sequence[Group]) -> list[list[float] | None]:
        by_group = [[(group.prompt_ids, rollout.ids) for rollout in group.rollouts] for group in groups]
        found = self._served(self._client, by_group) if self._client else self._local(by_group)
        rollouts = (rollout for group in groups for rollout in group.rollouts)
        return [
            own and [teacher - student for teacher, student in zip(own, _sampled_logprobs(rollout), strict=True)]
            for rollout, own in zip(rollouts, found, strict=True)
        ]

    @cached_property
    def _model(self) -> PreTrainedModel:
        settings = self.settings
        model = settings.placement.load(
            AutoModelForCausalLM, settings.model, trust_remote_code=settings.trust_remote_code
        )
        share_if_possible(model)
        return model

    @torch.inference_mode()
    def _local(self, groups: Sequence[Sequence[_Row]]) -> Sequence[list[float] | None]:
        """A group at a time, so that its prompt is computed once."""
        return [own.tolist() for rows in groups for own in token_logprobs(self._model, rows)]

    def _served(self, client: Client, groups: Sequence[Sequence[_Row]]) -> Sequence[list[float] | None]:
        assert self.settings.endpoint is not None
        fields = {"model": self.settings.model, "echo": True, "logprobs": 1, "max_tokens": 1}
        rows = [row for own in groups for row in own]
        bodies = [{"prompt": [*prompt, *ids], **fields, **self.settings.endpoint.extra_body} for prompt, ids in rows]
        found = client.post_all("/completions", bodies, _read_reply)
        return [own and own[-len(ids) :] for own, (_, ids) in zip(found, rows, strict=True)]


def _read_reply(body: Any, reply: Any) -> list[float]:
    """The log-probabilities of the prompt's tokens, but for the first, which has none."""
    found, sent = reply["choices"][0]["logprobs"]["token_logprobs"], len(body["prompt"])
    if len(found) not in (sent, sent + 1):
        raise ValueError(f"it has {len(found)} log-probabilities for a prompt of {sent} tokens")
    return list(map(float, found[1:sent]))


def _sampled_logprobs(rollout: Rollout) -> list[float]:
    return [
        value
        for step in rollout.steps
        for value in step.logprobs or [log(max(each, _LEAST_PROBABILITY)) for each in step.probabilities]
    ]
