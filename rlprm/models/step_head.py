"""SPRM's head, which scores steps from the policy's own hidden states."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel


class StepHead(nn.Module):
    """It reads the output of the second-to-last layer, and passes back only `backbone_share` of its gradient."""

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
