"""Faster linear layers, LoRA's above all, put in place for a block of code."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from rlprm.models import cpu
from rlprm.models.attention import ARCHITECTURES

_SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Layers that read the same input, in the architectures that share prefixes."""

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
        if cpu.packs(weight.device, dtype):
            for layers in _sibling_layers(model):
                joint = _JointProduct(_packed_forward(layers, dtype), [layer.out_features for layer in layers])
                for index, layer in enumerate(layers):
                    patches.enter_context(replacing_forward(layer, partial(joint.part, index)))
        for layer in _linear_layers(model):
            if cpu.packs(weight.device, dtype):
                patches.enter_context(replacing_forward(layer, _packed_forward([layer], dtype)))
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
        if not _is_linear(child):
            yield from _linear_layers(child)
        elif "forward" not in vars(child):
            yield child


def _sibling_layers(model: nn.Module) -> Iterator[list[Any]]:
    is_known = getattr(getattr(model, "config", None), "model_type", None) in ARCHITECTURES
    for module, names in product(model.modules() if is_known else (), _SIBLINGS):
        layers = [getattr(module, name, None) for name in names]
        if all(_is_linear(layer) and "forward" not in vars(layer) for layer in layers):
            yield layers


def _is_linear(layer: Any) -> bool:
    return type(layer) is nn.Linear or _is_plain_lora(layer)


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


def _packed_forward(layers: list[Any], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """The layers' outputs side by side. For a few rows, a product's cost is mostly in starting it.

    LoRA is merged only in float32. In bf16, most of its change to a weight would be lost to rounding, so its down
    projections become further rows of the weight, and its up projections one block-diagonal product.
    """
    weights, downs, ups = [layer.weight.detach().to(dtype) for layer in layers], [], []
    for index, layer in enumerate(layers):
        own = [weights[index].new_zeros(layer.out_features, 0)]
        for down, up, scaling in _adapters(layer, dtype):
            if dtype == torch.float32:
                weights[index] = torch.addmm(weights[index], up, down, alpha=scaling)
            else:
                downs.append(down)
                own.append(up * scaling)
        ups.append(torch.cat(own, dim=1))
    weight, sizes, bias = torch.cat(weights + downs), [sum(map(len, weights)), sum(map(len, downs))], None
    if any(layer.bias is not None for layer in layers):
        biases = [weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        bias = nn.functional.pad(torch.cat(biases).to(dtype), (0, sizes[1]))
    first = cpu.packed_linear(weight, bias)
    if not downs:
        return first
    second = cpu.packed_linear(torch.block_diag(*ups), None)

    def forward(inputs: Tensor) -> Tensor:
        outputs, low_rank = first(inputs).split_with_sizes(sizes, -1)
        return second(low_rank).add_(outputs)

    return forward


class _JointProduct:
    """The first of the layers that is given an input computes all their outputs."""

    def __init__(self, forward: Callable[[Tensor], Tensor], sizes: list[int]) -> None:
        self._forward, self._sizes = forward, sizes
        self._inputs: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def part(self, index: int, inputs: Tensor) -> Tensor:
        if inputs is not self._inputs or index not in self._outputs:
            self._inputs, self._outputs = (
                inputs,
                dict(enumerate(self._forward(inputs).split_with_sizes(self._sizes, -1))),
            )
        output = self._outputs.pop(index)
        self._inputs = inputs if self._outputs else None  # or a long prompt's activations would be kept in each layer
        return output


def _with_adapters(plain: Callable[[Tensor], Tensor], adapters: list[_Adapter], inputs: Tensor) -> Tensor:
    """The same arithmetic as in training."""
    rows = inputs.flatten(0, -2)
    outputs = plain(rows)
    for down, up, scaling in adapters:
        outputs.addmm_(rows.to(down.dtype) @ down.T, up.T, alpha=scaling)
    return outputs.unflatten(0, inputs.shape[:-1])
