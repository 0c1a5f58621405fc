"""Heads that are trained with the policy: SPRM's, and PPO's critic."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, inject_adapter_in_model
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel
from transformers.integrations import is_deepspeed_zero3_enabled

from rlprm.errors import UserError
from rlprm.models.loading import explaining_load_errors, head_dtype

_SHARED_INPUTS = ("input_ids", "attention_mask", "position_ids", "rlprm_attend")


@dataclass(frozen=True)
class Head:
    """It is a submodule of the policy, so that one engine shards and trains both, and is saved in a file of its own."""

    name: str
    module: Any
    """An `nn.Module` whose `watching(backbone)` collects its output for each token."""
    learning_rate: float
    metadata: dict[str, str]

    @property
    def file(self) -> str:
        return f"{self.name}.safetensors"

    @property
    def trained(self) -> set[str]:
        return {name for name, weight in self.module.named_parameters() if weight.requires_grad}

    def restore(self, checkpoint: str) -> None:
        file = Path(checkpoint, self.file)
        saved = read_head(file, self.metadata["rlprm_format"])[0] if file.is_file() else {}
        if saved.keys() != self.trained:
            raise UserError(f"{checkpoint} does not hold this {self.name}. Resume a run that has the same one.")
        self.module.load_state_dict(saved, strict=False)


def read_head(file: Path, version: str) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A saved head's weights and metadata."""
    with safe_open(file, "pt") as stored:
        if (stored.metadata() or {}).get("rlprm_format") != version:
            raise UserError(f"{file} is of a format that this release cannot read. Upgrade rlprm.")
        return load_file(file), stored.metadata()


class StepHead(nn.Module):
    """SPRM's. It reads the second-to-last layer's output, and passes back only `backbone_share` of the gradient."""

    def __init__(self, width: int, dropout: float = 0.0, backbone_share: float = 0.0) -> None:
        super().__init__()
        # Not initialised to zero: a head that says exactly 0.5 agrees with no outcome, and would never learn.
        self.layers = nn.Sequential(
            nn.Linear(width, 2 * width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(2 * width, 1)
        )
        self._backbone_share = backbone_share

    def forward(self, hidden: Tensor) -> Tensor:
        damped = hidden.detach() + self._backbone_share * (hidden - hidden.detach())
        with torch.autocast(hidden.device.type, enabled=False):
            return self.layers(damped.to(next(self.parameters()).dtype))[..., 0].float()

    @contextmanager
    def watching(self, backbone: Any) -> Iterator[list[Tensor]]:
        """Collects a logit for each token, (rows, tokens), for each pass through the backbone."""
        depth = backbone.config.get_text_config().num_hidden_layers
        layers = next(each for each in backbone.modules() if isinstance(each, nn.ModuleList) and len(each) == depth)
        hidden: list[Tensor] = []
        logits: list[Tensor] = []
        # The head runs after the backbone, and not inside a layer that activation checkpointing would run again.
        with (
            layers[-1].register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])),
            backbone.register_forward_hook(lambda *_: logits.append(self(hidden.pop()))),
        ):
            yield logits


def backbone_of(policy: PreTrainedModel) -> PreTrainedModel:
    """The layers, without the language-model head."""
    return (policy.get_base_model() if isinstance(policy, PeftModel) else policy).base_model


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
