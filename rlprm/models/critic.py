"""PPO's critic: a value head on the policy's hidden states, or on those of a model of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from rlprm.models.loading import explaining_load_errors, head_dtype

_SHARED_INPUTS = ("input_ids", "attention_mask", "position_ids", "rlprm_layout")


class Critic(nn.Module):
    """It runs inside the policy's forward pass, so that one engine shards, trains and saves both."""

    def __init__(self, policy: PreTrainedModel, body: PreTrainedModel | None = None) -> None:
        super().__init__()
        self.body = body
        self.head = nn.Linear((body or policy).config.get_text_config().hidden_size, 1, dtype=head_dtype(policy))
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    @contextmanager
    def watching(self, backbone: nn.Module) -> Iterator[list[Tensor]]:
        """Collects the value after each token, (rows, tokens), for each pass through the policy's backbone."""
        values: list[Tensor] = []

        def evaluate(_: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            if self.body is not None:
                inputs = {name: kwargs[name] for name in _SHARED_INPUTS if name in kwargs}
                output = self.body(*args, **inputs, use_cache=False)
            with torch.autocast(output[0].device.type, enabled=False):
                values.append(self.head(output[0].to(self.head.weight.dtype))[..., 0].float())

        with backbone.register_forward_hook(evaluate, with_kwargs=True):
            yield values


def load_critic_body(name: str, policy: PreTrainedModel, trust_remote_code: bool) -> PreTrainedModel:
    """In the policy's precision, and with LoRA of the policy's rank if that has LoRA."""
    with explaining_load_errors(name):
        body = AutoModel.from_pretrained(name, dtype=policy.dtype, trust_remote_code=trust_remote_code)
    if isinstance(own := getattr(policy, "peft_config", {}).get("default"), LoraConfig):
        adapter = LoraConfig(r=own.r, lora_alpha=own.lora_alpha, target_modules="all-linear")
        inject_adapter_in_model(adapter, body, adapter_name="critic")
        for weight in body.parameters():
            if weight.requires_grad and not is_deepspeed_zero3_enabled():
                weight.data = weight.data.float()
    return body
