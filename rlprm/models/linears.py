"""Faster linear layers, LoRA's above all, put in place for a block of code."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from rlprm.models import cpu

_Adapter = tuple[Tensor, Tensor, float]
"""LoRA's down and up projections, and its scaling."""


@contextmanager
def replacing_forward(layer: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    earlier, layer.forward = vars(layer).get("forward"), forward
    try:
        yield
    finally:
        del layer.forward
        if earlier:
            layer.forward = earlier


@contextmanager
def fast_inference(model: nn.Module) -> Iterator[None]:
    """For weights that do not change inside the block. They are not written to, so they cannot drift."""
    weight = next(model.parameters())
    kind = weight.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
    with ExitStack() as patches:
        for layer in _linear_layers(model):
            if cpu.packs(weight.device, dtype):
                patches.enter_context(replacing_forward(layer, _packed_forward(layer, dtype)))
            elif weight.is_cuda:
                patches.enter_context(replacing_forward(layer, _cast_forward(layer, dtype)))
        yield


@contextmanager
def fast_training(model: Any, bf16: bool) -> Iterator[None]:
    """For a forward pass and its backward pass."""
    device = next(model.parameters()).device
    with ExitStack() as modes:
        for layer in _linear_layers(model) if device.type == "cuda" or cpu.is_tuned(device) else ():
            # ZeRO-3 gathers a weight only while its own module runs.
            if isinstance(layer, lora.Linear) and not hasattr(layer.weight, "ds_id"):
                modes.enter_context(replacing_forward(layer, partial(_lora_in_place, layer)))
        if cpu.is_tuned(device):
            modes.enter_context(cpu.training_kernels(model, bf16))
        yield


def _lora_in_place(layer: Any, inputs: Tensor) -> Tensor:
    """peft's own pass makes two copies of the input and three of the output, which costs as much as the products."""
    rows = inputs.flatten(0, -2)
    outputs = layer.base_layer(rows)
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        down, up = (weights[name].weight.to(outputs.dtype) for weights in (layer.lora_A, layer.lora_B))
        outputs.addmm_(layer.lora_dropout[name](rows) @ down.T, up.T, alpha=layer.scaling[name])
    return outputs.unflatten(0, inputs.shape[:-1])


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


def _adapters(layer: Any, dtype: torch.dtype) -> list[_Adapter]:
    return [
        (layer.lora_A[name].weight.to(dtype), layer.lora_B[name].weight.to(dtype), layer.scaling[name])
        for name in getattr(layer, "active_adapters", ())
        if name in layer.lora_A
    ]


def _cast_forward(layer: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """In inference mode, autocast would cast float32 weights again for every token."""
    weight, bias = layer.weight.to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    return partial(
        _with_adapters, lambda rows: nn.functional.linear(rows.to(dtype), weight, bias), _adapters(layer, dtype)
    )


def _packed_forward(layer: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """LoRA is merged only in float32. In bf16, most of its change to a weight would be lost to rounding."""
    weight, bias = layer.weight.detach().to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    adapters = _adapters(layer, dtype)
    if dtype == torch.float32:
        for down, up, scaling in adapters:
            weight = torch.addmm(weight, up, down, alpha=scaling)
        adapters = []
    plain = cpu.packed_linear(weight, bias)
    return partial(_with_adapters, plain, adapters) if adapters else plain


def _with_adapters(plain: Callable[[Tensor], Tensor], adapters: list[_Adapter], inputs: Tensor) -> Tensor:
    """The same arithmetic as in training."""
    rows = inputs.flatten(0, -2)
    outputs = plain(rows)
    for down, up, scaling in adapters:
        outputs.addmm_(rows.to(down.dtype) @ down.T, up.T, alpha=scaling)
    return outputs.unflatten(0, inputs.shape[:-1])
