"""Loading a model that only makes inferences: where it sits, and in what precision."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from typing import Annotated, Any, Literal, TypeVar

import torch
from peft import PeftModel
from pydantic import BeforeValidator, Field
from transformers import BitsAndBytesConfig, PreTrainedModel

from rlprm.errors import UserError
from rlprm.models.cpu import processor_name
from rlprm.models.loading import base_of_adapter, bf16_is_fast, explaining_load_errors, unsharded
from rlprm.settings import Settings

_HEADS = ["lm_head", "classifier", "score"]
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}

Item = TypeVar("Item")
_Device = Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")]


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

    def check(self) -> None:
        self.own_device()
        if self.precision.endswith("bit") and find_spec("bitsandbytes") is None:
            raise UserError(f"placement.precision: {self.precision} needs bitsandbytes. Install rlprm[quantize].")

    def budget(self) -> int:
        return self.batch_tokens or _BATCH_TOKENS[self.own_device().type]

    def load(self, loader: Any, name: str, **options: Any) -> PreTrainedModel:
        """`loader` is one of transformers' auto classes. An adapter is merged only in float32, which keeps it whole."""
        self.check()
        base, quantised = base_of_adapter(name), self.precision.endswith("bit")
        natural = "bfloat16" if bf16_is_fast() else "float32"
        options |= {"dtype": natural if quantised or self.precision == "auto" else self.precision}
        if quantised:
            bits = {f"load_in_{self.precision}": True, "bnb_4bit_compute_dtype": natural, "bnb_4bit_quant_type": "nf4"}
            options["quantization_config"] = BitsAndBytesConfig(**bits, llm_int8_skip_modules=_HEADS)
            logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it notes a cast in every layer of every pass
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
