"""A pretrained model made ready to be trained as a PRM."""

from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, PreTrainedModel

from rlprm.errors import UserError
from rlprm.models.loading import explaining_load_errors, unsharded
from rlprm.scorers.causal import CausalPRM
from rlprm.scorers.classifier import Classifier
from rlprm.scorers.encoder import GroundedPRM
from rlprm.scorers.windows import TOKEN_TYPES

_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")


def load_backbone(
    name: str, heads: int, max_tokens: int, dtype: torch.dtype
) -> tuple[type[Classifier], PreTrainedModel]:
    with explaining_load_errors(name):
        config = AutoConfig.from_pretrained(name, num_labels=heads)
    kind = _kind(name, config)
    limit = getattr(config, "max_position_embeddings", max_tokens) - (2 if "roberta" in config.model_type else 0)
    if max_tokens > limit:
        raise UserError(f"prm.training.max_tokens: {name} reads at most {limit} tokens. Lower it.")
    # Each example is seen about once, and on a CPU drawing dropout masks takes a large share of a step.
    config.update(dict.fromkeys(_DROPOUTS, 0.0))
    with explaining_load_errors(name), unsharded():
        model = kind.loader.from_pretrained(name, config=config, dtype=dtype, ignore_mismatched_sizes=True)
    if kind is GroundedPRM:
        _add_match_types(model)
    return kind, model


def _kind(name: str, config: Any) -> type[Classifier]:
    if getattr(config, "type_vocab_size", 0):
        return GroundedPRM
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
        return CausalPRM
    raise UserError(
        f"prm.training.backbone: {name} has no token types. Use a BERT, RoBERTa or ELECTRA encoder, or a causal model."
    )


def _add_match_types(model: PreTrainedModel) -> None:
    """Each new token type starts near the segment embedding that it refines."""
    embeddings = model.base_model.embeddings
    embeddings.word_embeddings.requires_grad_(False)  # words that training never shows must stay comparable
    segments = embeddings.token_type_embeddings.weight.detach()
    types = segments[torch.arange(TOKEN_TYPES) % 2 % len(segments)]
    types[2:] += 0.02 * torch.randn(TOKEN_TYPES // 2 - 1, types.size(1)).repeat_interleave(2, dim=0)
    embeddings.token_type_embeddings = nn.Embedding.from_pretrained(types, freeze=False)
    model.config.type_vocab_size = TOKEN_TYPES
