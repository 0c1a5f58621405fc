"""An attention backend for transformers whose pattern is supplied with each forward pass."""

from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from rlprm.models.cpu import attends_by_products, product_attention

BACKEND = "rlprm_shared_prefix"

# In these, tokens meet only in attention, `position_ids` alone places them, and the head's output is the logits.
# Each is tested against plain passes.
ARCHITECTURES = ("gemma", "gpt2", "gpt_neox", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")

# Not cuDNN, which builds and keeps a graph for every new shape; ours change with each token.
_ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Layout(Protocol):
    """Decides which tokens each token of a forward pass sees."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """From (1, heads, tokens, dim) each to (1, tokens, heads, dim)."""


def share_if_possible(model: PreTrainedModel) -> bool:
    if is_possible := obstacle_to_sharing(model) is None:
        enable_sharing(model)
    return is_possible


def obstacle_to_sharing(model: PreTrainedModel) -> str | None:
    """Why prefixes cannot be shared exactly in this model; None if they can."""
    config = model.config
    if config.model_type not in ARCHITECTURES:
        return f"its architecture, {config.model_type}, is not known to pack exactly"
    if config._attn_implementation not in ("sdpa", BACKEND):
        return f"it is set to {config._attn_implementation} attention, not sdpa"
    if getattr(config, "sliding_window", None) and "sliding_attention" in _layer_types(config):
        return "it has sliding-window attention"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the length of the batch"
    if any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values()):
        return "its adapter adds virtual tokens"
    return None


def enable_sharing(model: PreTrainedModel) -> None:
    """Let the model take a layout. Without one it behaves as under sdpa."""
    AttentionInterface.register(BACKEND, _attend)
    AttentionMaskInterface.register(BACKEND, sdpa_mask)
    # For good, not for a block: activation checkpointing runs the layers again during the backward pass.
    model.config._attn_implementation = BACKEND


def layout_inputs(layout: Layout, tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """Model arguments that run one row of tokens, shaped (tokens,), under a layout."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Any 4D mask stops transformers from building its own, which would be (tokens, tokens).
        "attention_mask": torch.zeros(1, 1, 1, 1, device=tokens.device),
        "use_cache": False,
        "rlprm_layout": layout,
    }


def masked_attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> Tensor:
    """For queries in which the heads that share a key head are folded into its rows, so that no key is repeated."""
    scale, dropout = options.get("scaling") or query.size(-1) ** -0.5, options.get("dropout", 0.0)
    if attends_by_products(layer, value):
        return product_attention(query, key, value, mask, scale, dropout)
    return nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["sliding_attention"]  # unlisted: the window is on every layer


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    rlprm_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if rlprm_layout is None:
        return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)
    kernels = sdpa_kernel(_ANY_SHAPE_KERNELS) if value.is_cuda else nullcontext()
    with kernels, torch.autocast(value.device.type, enabled=False):
        return rlprm_layout.attend(layer, query.to(value.dtype), key.to(value.dtype), value, **options), None
