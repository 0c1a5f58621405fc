"""Faster matrix products on a CPU, through the oneDNN kernels that ship in torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from peft.tuners import lora
from torch import Tensor, nn

_TYPICAL_ROWS = 16  # oneDNN chooses a weight layout for a batch size; any size then works


def has_native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@contextmanager
def packed_linears(model: nn.Module) -> Iterator[None]:
    """For inference: run linear layers from packed copies of their weights, with LoRA merged into the copies.

    The model's own weights are not written to, so they cannot drift. Does nothing off the CPU.
    """
    dtype = _compute_dtype(model)
    layers = list(_linear_layers(model)) if dtype else []
    try:
        for layer in layers:
            weight = torch.ops.mkldnn._reorder_linear_weight(_merged_weight(layer).to(dtype), _TYPICAL_ROWS)
            layer.forward = partial(_linear, weight=weight, bias=None if layer.bias is None else layer.bias.to(dtype))
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _compute_dtype(model: nn.Module) -> torch.dtype | None:
    """The type that products are computed in, if oneDNN has fast kernels for it here."""
    weight = next(model.parameters())
    if weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return None
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    return dtype if dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bf16()) else None


def _linear_layers(module: nn.Module) -> Iterator[nn.Linear | lora.Linear]:
    for child in module.children():
        if "forward" not in vars(child) and (type(child) is nn.Linear or _is_plain_lora(child)):
            yield child
        else:
            yield from _linear_layers(child)


def _is_plain_lora(layer: nn.Module) -> bool:
    return (
        type(layer) is lora.Linear
        and type(layer.base_layer) is nn.Linear
        and not (layer.merged or layer.disable_adapters or layer.lora_variant or any(layer.lora_bias.values()))
    )


def _merged_weight(layer: nn.Linear | lora.Linear) -> Tensor:
    weight = layer.weight.detach()
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A:
            up, down = layer.lora_B[name].weight.to(weight.dtype), layer.lora_A[name].weight.to(weight.dtype)
            weight = torch.addmm(weight, up, down, alpha=layer.scaling[name])
    return weight


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.to(weight.dtype), weight, bias, "none", [], "")
