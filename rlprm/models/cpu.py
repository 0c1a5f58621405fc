"""All the tuning that is particular to CPUs, mostly through the oneDNN kernels that ship in torch."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_TYPICAL_ROWS = 16  # oneDNN chooses a weight layout for a batch size; any size then works
_SMALLEST_SIDE = 64  # below this, a product is over before oneDNN has set up


def is_tuned(device: torch.device) -> bool:
    """Whether the tuning applies."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def attends_by_products(layer: nn.Module, values: Tensor) -> bool:
    """A CPU's fused attention kernel gains nothing from bf16, and plain products take half its time.

    They round the scores to bf16, so they are not for keys with a bias, which can make every score large.
    """
    is_unbiased = getattr(getattr(layer, "config", None), "attention_bias", True) is False
    return is_unbiased and values.dtype == torch.bfloat16 and is_tuned(values.device)


def has_native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def processor_name(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """Virtual machines give processors of any age the same name, so this adds what sets their speed apart."""
    described = cpuinfo.read_text(encoding="utf-8") if cpuinfo.exists() else ""
    generation = re.findall(r"^cpu (family)\s*: (\d+)\n(model)\s*: (\d+)$", described, re.MULTILINE)[:1]
    traits = [*map(" ".join, generation), torch.backends.cpu.get_cpu_capability(), *["bf16"] * has_native_bf16()]
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')} ({', '.join(traits)})"


@contextmanager
def training_kernels(model: Any, bf16: bool) -> Iterator[None]:
    with ExitStack() as modes:
        if not bf16 and _mkl_is_slow():
            modes.enter_context(_OneDnnProducts())
        is_encoder = bool(getattr(model.config, "type_vocab_size", None))
        if bf16 and is_encoder and _mkl_is_slow():
            # For an encoder's short inputs, the fused kernel's backward pass takes as long as all the rest.
            modes.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation("eager")
        yield


def _mkl_is_slow() -> bool:
    """On AMD's AVX-512 processors, torch's float32 products run at half the speed of oneDNN's."""
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and torch.cpu._is_avx512_supported()


class _OneDnnProducts(TorchDispatchMode):
    """Below autograd, so it serves the backward pass too."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.mm.default:
            left, right = args
            if left.dtype == torch.float32 and min(*left.shape, right.size(1)) >= _SMALLEST_SIDE:
                return _linear(left, right.t(), None)
        return operation(*args, **(kwargs or {}))


def keep_quantised_layout(model: nn.Module) -> None:
    """Outside training, bitsandbytes would repack its weights for good, in a layout that has no backward pass."""
    for layer in model.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.__dict__["support_avx512bf16_for_cpu"] = False


def packs(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN has fast kernels here for products of this type."""
    return is_tuned(device) and (dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bf16()))


def packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer that runs from a copy of its weight, in oneDNN's own layout."""
    return partial(_linear, weight=_packed(weight), bias=bias)


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.to(weight.dtype), weight, bias, "none", [], "")
