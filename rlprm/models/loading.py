"""Loading tokenizers and models: for training with LoRA, for inference on a chosen device, or only their sizes."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from pydantic import BeforeValidator, Field
from torch import nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations import deepspeed

from rlprm.errors import UserError
from rlprm.models.cpu import has_native_bf16, processor_name
from rlprm.settings import Settings

_HEADS = ["lm_head", "classifier", "score"]
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
_SIZE_KEYS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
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

Item = TypeVar("Item")
_Device = Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")]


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
        policy = PeftModel.from_pretrained(model, name, is_trainable=True, autocast_adapter_dtype=in_float32)
    else:
        policy = add_lora(model, lora, "CAUSAL_LM", autocast_adapter_dtype=in_float32) if lora else model
    if model.config.get_text_config() is not model.config:
        _freeze_all_but_text(model)
    return policy


def merged_policy(name: str, options: Mapping[str, Any], dtype: str) -> PreTrainedModel:
    """On the CPU. An adapter is merged in float32, into its base as that was loaded for training, rounding and all."""
    base = base_of_adapter(name)
    with explaining_load_errors(base or name):
        model = AutoModelForCausalLM.from_pretrained(base or name, **options)
    if getattr(model, "is_quantized", False):
        model = model.dequantize()
    model = model.to("cpu", torch.float32)
    if base:
        model = PeftModel.from_pretrained(model, name, torch_device="cpu").merge_and_unload()
    return model.to(getattr(torch, dtype))


def quantization(precision: str, compute_dtype: str) -> BitsAndBytesConfig:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it notes a cast in every layer of every pass
    bits = {f"load_in_{precision}": True, "bnb_4bit_compute_dtype": compute_dtype, "bnb_4bit_quant_type": "nf4"}
    return BitsAndBytesConfig(**bits, llm_int8_skip_modules=_HEADS)


def _freeze_all_but_text(model: PreTrainedModel) -> None:
    """A vision tower gets no gradient from text, and DDP would wait for one."""
    used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    for weight in model.parameters():
        weight.requires_grad &= weight in used


def add_lora(model: PreTrainedModel, lora: LoraSettings, task: str | None = None, **options: Any) -> PeftModel:
    try:
        return get_peft_model(model, LoraConfig(task_type=task, **lora.model_dump()), **options)
    except ValueError as error:
        raise UserError(f"lora: {error}") from None


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    was_training = module.training
    try:
        module.eval()
        yield
    finally:
        module.train(was_training)


def head_dtype(policy: PreTrainedModel) -> torch.dtype:
    """ZeRO-3 needs all trained weights in one type."""
    return policy.dtype if deepspeed.is_deepspeed_zero3_enabled() else torch.float32


def match_reference_adapter(model: PreTrainedModel) -> None:
    """TRL's frozen copy of an adapter is always float32, and ZeRO-3 needs it in the adapter's own type."""
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        if ".ref." in name:
            weight.data = weight.data.to(weights[name.replace(".ref.", ".default.")].dtype)


def load_config(name: str, trust_remote_code: bool = False, revision: str | None = None) -> PretrainedConfig:
    with explaining_load_errors(name):
        return AutoConfig.from_pretrained(
            base_of_adapter(name) or name, trust_remote_code=trust_remote_code, revision=revision
        )


def base_of_adapter(name: str) -> str | None:
    is_adapter = (Path(name) / "adapter_config.json").is_file()
    return PeftConfig.from_pretrained(name).base_model_name_or_path if is_adapter else None


def load_tokenizer(name: str, trust_remote_code: bool = False, revision: str | None = None) -> PreTrainedTokenizerBase:
    if not Path(name, "tokenizer_config.json").is_file():  # peft saves an adapter without one
        name = base_of_adapter(name) or name
    with explaining_load_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code, revision=revision)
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


class Placement(Settings):
    device: Annotated[list[_Device], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []
    """By default beside the policy. A machine's ranks take the listed devices in turn."""
    precision: Literal["auto", "float32", "bfloat16", "float16", "8bit", "4bit"] = "auto"
    batch_tokens: int | None = Field(default=None, gt=0)
    """The most tokens in one forward pass, unless a single input has more."""

    def own_device(self) -> torch.device:
        rank = int(os.environ.get("LOCAL_RANK", 0))
        if not self.device:
            return torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
        device = torch.device(self.device[rank % len(self.device)])
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"placement.device: there is no {device}; {torch.cuda.device_count()} GPUs are visible.")
        return device

    @property
    def tokens_a_batch(self) -> int:
        return self.batch_tokens or _BATCH_TOKENS[self.own_device().type]

    def check(self) -> None:
        self.own_device()
        if self.precision.endswith("bit") and find_spec("bitsandbytes") is None:
            raise UserError(f"placement.precision: {self.precision} needs bitsandbytes. Install rlprm[quantize].")

    def run_in_batches(self, run: Callable[[list[Item]], Sequence[Any]], inputs: Iterable[Item]) -> dict[Item, Any]:
        """`run`'s result for each distinct input that has any `steps`. Inputs say how many `tokens` they hold."""
        batches = by_size(filter(attrgetter("steps"), inputs), attrgetter("tokens"), self.tokens_a_batch)
        return {each: result for batch in batches for each, result in zip(batch, run(batch), strict=True)}

    def load(self, loader: Any, name: str, **options: Any) -> PreTrainedModel:
        """`loader` is one of transformers' auto classes. An adapter is merged only in float32, which keeps it whole."""
        self.check()
        base, quantised = base_of_adapter(name), self.precision.endswith("bit")
        natural = "bfloat16" if bf16_is_fast() else "float32"
        options |= {"dtype": natural if quantised or self.precision == "auto" else self.precision}
        if quantised:
            options["quantization_config"] = quantization(self.precision, natural)
        with explaining_load_errors(name), unsharded():
            model = loader.from_pretrained(base or name, device_map={"": self.own_device()}, **options)
            if base:
                model = PeftModel.from_pretrained(model, name, torch_device=str(model.device))
                model = model.merge_and_unload() if options["dtype"] == "float32" and not quantised else model
        return model.eval()


def device_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return f"{processor_name()}, {torch.get_num_threads()} thread(s)"


def by_size(items: Iterable[Item], size: Callable[[Item], int], budget: int) -> Iterator[list[Item]]:
    """Distinct items in batches of at most `budget` once padded. Longest first, so that little is padding."""
    ordered = sorted(dict.fromkeys(items), key=size, reverse=True)
    start = 0
    while start < len(ordered):
        count = max(budget // size(ordered[start]), 1)
        yield ordered[start : start + count]
        start += count


def config_of(name: str) -> PretrainedConfig:
    """For a known model, only its sizes are right."""
    if name not in _KNOWN:
        return load_config(name)
    architecture, sizes, vocabulary, tied = _KNOWN[name]
    return AutoConfig.for_model(
        architecture, vocab_size=vocabulary, tie_word_embeddings=tied, **dict(zip(_SIZE_KEYS, sizes, strict=True))
    )


@dataclass(frozen=True)
class ModelShape:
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
    def of(cls, name: str) -> "ModelShape":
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
