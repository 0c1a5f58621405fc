"""All the tuning that is particular to CPUs, mostly through the oneDNN kernels that ship in torch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from rlprm.models.patching import replaced_forward

_TYPICAL_ROWS = 16  # oneDNN chooses a weight layout for a batch size; any size then works
_SMALLEST_SIDE = 64  # below this, a product is over before oneDNN has set up


def is_tuned(device: torch.device) -> bool:
    """Whether anything in this module applies."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def attention_dtype(values: Tensor) -> torch.dtype:
    """A CPU's bf16 attention kernels are slower than its float32 ones."""
    return torch.float32 if values.dtype == torch.bfloat16 and is_tuned(values.device) else values.dtype


def has_native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def packed_linears(model: nn.Module) -> Iterator[None]:
    """For inference: run linear layers from packed copies of their weights, with LoRA merged into the copies.

    The model's own weights are not written to, so they cannot drift. Does nothing off the CPU.
    """
    dtype = _compute_dtype(model)
    with ExitStack() as patches:
        for layer in _linear_layers(model) if dtype else ():
            weight = torch.ops.mkldnn._reorder_linear_weight(_merged_weight(layer).to(dtype), _TYPICAL_ROWS)
            bias = None if layer.bias is None else layer.bias.to(dtype)
            patches.enter_context(replaced_forward(layer, partial(_linear, weight=weight, bias=bias)))
        yield


def fast_products(device: torch.device, bf16: bool) -> AbstractContextManager:
    """For training: float32 products go to oneDNN on AMD's AVX-512 processors, where torch's MKL runs at half speed."""
    is_amd = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    applies = is_tuned(device) and not bf16 and is_amd and torch.cpu._is_avx512_supported()
    return _OneDnnProducts() if applies else nullcontext()


class _OneDnnProducts(TorchDispatchMode):
    """Below autograd, so it serves the backward pass too."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.mm.default:
            left, right = args
            if left.dtype == torch.float32 and min(*left.shape, right.size(1)) >= _SMALLEST_SIDE:
                return _linear(left, right.t(), None)
        return operation(*args, **(kwargs or {}))


def _compute_dtype(model: nn.Module) -> torch.dtype | None:
    """The type that products are computed in, if oneDNN has fast kernels for it here."""
    weight = next(model.parameters())
    if not is_tuned(weight.device):
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    return dtype if dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bf16()) else None


def _linear_layers(module: nn.Module) -> Iterator[nn.Linear | lora.Linear]:
    for child in module.children():
        if "forward" not in vars(child) and (type(child) is nn.Linear or _is_plain_lora(child)):
            yield child
        else:
            yield from _linear_layers(child)


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(layer) is lora.Linear
        and type(layer.base_layer) is nn.Linear
        and not (layer.merged or layer.disable_adapters or layer.lora_variant or any(layer.lora_bias.values()))
    )


def _merged_weight(layer: Any) -> Tensor:
    weight = layer.weight.detach()
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A:
            up, down = layer.lora_B[name].weight.to(weight.dtype), layer.lora_A[name].weight.to(weight.dtype)
            weight = torch.addmm(weight, up, down, alpha=layer.scaling[name])
    return weight


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.to(weight.dtype), weight, bias, "none", [], "")
