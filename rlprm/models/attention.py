"""The backend of transformers' attention interface through which a model shares prefixes, and the models it suits."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as softcapped_attention_forward

from rlprm.models.cpu import attends_by_products

logger = logging.getLogger(__name__)

BACKEND = "rlprm_shared_prefix"

# In these, tokens meet only in attention, and `position_ids` alone places them. Each is tested against plain passes.
ARCHITECTURES = (
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_neox", "granite"),
    *("llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3"),
)

# Not cuDNN, which builds and keeps a graph for every new shape; ours change with each token.
_ANY_SHAPE_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_KEPT_KEYS = 1536  # with more, attention weights are computed again in the backward pass, and not kept for it

Attend = Callable[..., Tensor]
"""An attention pattern: from a layer's query, key and value, (1, heads, tokens, dim), to (1, tokens, heads, dim).

The layer's options come as keywords: `scaling`, `dropout`, `sliding_window` and `softcap`.
"""


def shares_prefixes(model: PreTrainedModel) -> bool:
    return model.config._attn_implementation == BACKEND


def share_if_possible(model: PreTrainedModel, warn_for: str = "") -> bool:
    if (obstacle := obstacle_to_sharing(model)) is None:
        enable_sharing(model)
    elif warn_for:
        logger.warning("Each rollout will compute its own copy of the prompt, for %s: %s.", warn_for, obstacle)
    return obstacle is None


def obstacle_to_sharing(model: PreTrainedModel) -> str | None:
    """Why prefixes cannot be shared exactly in this model; None if they can."""
    text = model.config.get_text_config()
    if model.config.model_type not in ARCHITECTURES:
        return f"its architecture, {model.config.model_type}, is not known to pack exactly"
    if getattr(text, "use_bidirectional_attention", False):
        return "its tokens attend to later ones"
    rope = getattr(text, "rope_parameters", None) or {}
    if any(isinstance(own, dict) and own.get("rope_type") in ("dynamic", "longrope") for own in [rope, *rope.values()]):
        return "its position encoding depends on the length of the batch"
    if any(adapter.is_prompt_learning for adapter in getattr(model, "peft_config", {}).values()):
        return "its adapter adds virtual tokens"
    return None


def enable_sharing(model: PreTrainedModel) -> None:
    """Let the model take an attention pattern with each forward pass. Without one it attends as usual."""
    AttentionInterface.register(BACKEND, _attend)
    AttentionMaskInterface.register(BACKEND, _plain_mask)
    # For good, not for a block: activation checkpointing runs the layers again during the backward pass.
    model.config._attn_implementation = BACKEND


def pattern_inputs(attend: Attend, tokens: Tensor, positions: Tensor) -> dict[str, Any]:
    """Model arguments that run one row of tokens, shaped (tokens,), under an attention pattern."""
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Any 4D mask stops transformers from building its own, which would be (tokens, tokens).
        "attention_mask": torch.zeros(1, 1, 1, 1, device=tokens.device),
        "use_cache": False,
        "rlprm_attend": attend,
    }


def logit_scaling(config: PretrainedConfig) -> Callable[[Tensor], Tensor]:
    """What the model does to its head's output: Granite divides it, and Gemma 2 caps it."""
    if cap := getattr(config, "final_logit_softcapping", None):
        return lambda logits: (logits / cap).tanh() * cap
    divisor = getattr(config, "logits_scaling", 1.0)
    return partial(torch.div, other=divisor) if divisor != 1 else lambda logits: logits


@contextmanager
def without_logit_scaling(config: PretrainedConfig) -> Iterator[None]:
    """For a pass in which the head returns something other than logits."""
    neutral = {"final_logit_softcapping": None, "logits_scaling": 1.0}
    own = {key: getattr(config, key) for key in neutral if hasattr(config, key)}
    try:
        config.update({key: neutral[key] for key in own})
        yield
    finally:
        config.update(own)


def masked_attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
) -> Tensor:
    """For queries in which the heads that share a key head are folded into its rows, so that no key is repeated."""
    scale, dropout = options.get("scaling") or query.size(-1) ** -0.5, options.get("dropout", 0.0)
    if has_kernel(layer, value, options):
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    return _product_attention(query, key, value, mask, scale, dropout, options.get("softcap"))


def has_kernel(layer: nn.Module, value: Tensor, options: dict[str, Any]) -> bool:
    """Whether sdpa can do this layer's attention, and is worth using."""
    return not options.get("softcap") and not attends_by_products(layer, value)


def _product_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, dropout: float, softcap: float | None
) -> Tensor:
    """As transformers' eager attention, for (batch, heads, rows, dim) and an additive mask."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = (query * scale) @ key.mT
        weights = ((scores / softcap).tanh() * softcap if softcap else scores).add_(mask).softmax(-1)
        return nn.functional.dropout(weights, dropout) @ value

    if query.requires_grad and key.size(2) > _MOST_KEPT_KEYS:
        return checkpoint(attend, query, key, value, use_reentrant=False)
    return attend(query, key, value)


def _attend(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    rlprm_attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if rlprm_attend is None:
        plain = softcapped_attention_forward if options.get("softcap") else sdpa_attention_forward
        return plain(layer, query, key, value, attention_mask, **options)
    kernels = sdpa_kernel(_ANY_SHAPE_KERNELS) if value.is_cuda else nullcontext()
    with kernels, torch.autocast(value.device.type, enabled=False):
        return rlprm_attend(layer, query.to(value.dtype), key.to(value.dtype), value, **options), None


def _plain_mask(config: PretrainedConfig, **options: Any) -> Tensor | None:
    is_capped = config.model_type == "gemma2" and config.attn_logit_softcapping
    return (eager_mask if is_capped else sdpa_mask)(config=config, **options)
