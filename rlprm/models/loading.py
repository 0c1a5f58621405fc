"""Loading models and tokenizers, and attaching LoRA."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from pydantic import Field
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations import deepspeed

from rlprm.errors import UserError
from rlprm.models.cpu import has_native_bf16
from rlprm.settings import Settings


class LoraSettings(Settings):
    """Named as in peft's `LoraConfig`."""

    r: int = Field(default=16, gt=0)
    lora_alpha: float = Field(default=32, gt=0)
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)
    target_modules: str | list[str] = "all-linear"


def bf16_is_fast() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_native_bf16()


def load_policy(name: str, lora: LoraSettings | None, options: Mapping[str, Any]) -> PreTrainedModel:
    """A trainable model from a hub name, a model's folder or an adapter's. `options` go to `from_pretrained`."""
    base = base_of_adapter(name)
    with explaining_load_errors(base or name):
        model = AutoModelForCausalLM.from_pretrained(base or name, **options)
    # ZeRO-3 gathers a layer's weights together, and so needs them in one type.
    in_float32 = not deepspeed.is_deepspeed_zero3_enabled()
    if base:
        if lora is None:
            raise UserError(f"{name} is a LoRA adapter, but `lora` is null. Merge it first, or set `lora`.")
        return PeftModel.from_pretrained(model, name, is_trainable=True, autocast_adapter_dtype=in_float32)
    if lora is None:
        return model
    config = LoraConfig(task_type="CAUSAL_LM", **lora.model_dump())
    try:
        return get_peft_model(model, config, autocast_adapter_dtype=in_float32)
    except ValueError as error:
        raise UserError(f"lora: {error}") from None


def head_dtype(policy: PreTrainedModel) -> torch.dtype:
    """ZeRO-3 needs all trained weights in one type."""
    return policy.dtype if deepspeed.is_deepspeed_zero3_enabled() else torch.float32


def match_reference_adapter(model: PreTrainedModel) -> None:
    """TRL's frozen copy of an adapter is always float32, and ZeRO-3 needs it in the adapter's own type."""
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        if ".ref." in name:
            weight.data = weight.data.to(weights[name.replace(".ref.", ".default.")].dtype)


def load_config(name: str, trust_remote_code: bool = False) -> PretrainedConfig:
    with explaining_load_errors(name):
        return AutoConfig.from_pretrained(base_of_adapter(name) or name, trust_remote_code=trust_remote_code)


def base_of_adapter(name: str) -> str | None:
    is_adapter = (Path(name) / "adapter_config.json").is_file()
    return PeftConfig.from_pretrained(name).base_model_name_or_path if is_adapter else None


def load_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase:
    if not Path(name, "tokenizer_config.json").is_file():  # peft saves an adapter without one
        name = base_of_adapter(name) or name
    with explaining_load_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@contextmanager
def explaining_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        remedy = "Check the name or folder and the connection; for a gated model, run `hf auth login`."
        raise UserError(f"Cannot load the model '{name}': {reason} {remedy}") from error


@contextmanager
def unsharded() -> Iterator[None]:
    """Models loaded inside stay whole. Under ZeRO-3, `from_pretrained` would partition a scorer like the policy."""
    active = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = active
