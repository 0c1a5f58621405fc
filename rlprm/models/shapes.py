"""The sizes of models, without their weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, PretrainedConfig

from rlprm.models.loading import load_config, unsharded

_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_LLAMA_8B = ("llama", (32, 4096, 14336, 32, 8), 128256, False)
# The models that bundled recipes and checks name, so that these need neither a network nor a gated model's licence.
_KNOWN = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", (30, 576, 1536, 9, 3), 49152, True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (28, 1536, 8960, 12, 2), 151936, True),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", (28, 3584, 18944, 28, 4), 152064, False),
    "Qwen/Qwen3-8B": ("qwen3", (36, 4096, 12288, 32, 8), 151936, False),
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_8B,
    "dmis-lab/llama-3.1-medprm-reward-v1.0": _LLAMA_8B,
}


def config_of(name: str) -> PretrainedConfig:
    """For a known model, only its sizes are right."""
    if name not in _KNOWN:
        return load_config(name)
    architecture, sizes, vocabulary, tied = _KNOWN[name]
    return AutoConfig.for_model(
        architecture, vocab_size=vocabulary, tie_word_embeddings=tied, **dict(zip(_KEYS, sizes, strict=True))
    )


@dataclass(frozen=True)
class Shape:
    body: int
    """Weights, without the language-model head."""
    head: int
    """None of its own if it is tied."""
    linear_sides: int
    """The inputs and outputs of all linear layers, summed. LoRA has that many weights for each rank."""
    layers: int
    width: int
    key_width: int
    vocabulary: int

    @classmethod
    def of(cls, name: str) -> "Shape":
        config: Any = config_of(name).get_text_config()
        with torch.device("meta"), unsharded():
            model = AutoModel.from_config(config)
        heads = config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        linears = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
        return cls(
            body=sum(weight.numel() for weight in model.parameters()),
            head=0 if getattr(config, "tie_word_embeddings", True) else config.vocab_size * config.hidden_size,
            linear_sides=sum(layer.in_features + layer.out_features for layer in linears),
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            key_width=head_size * (getattr(config, "num_key_value_heads", None) or heads),
            vocabulary=config.vocab_size,
        )

    @property
    def weights(self) -> int:
        return self.body + self.head
