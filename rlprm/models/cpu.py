"""All the tuning that is particular to CPUs, mostly through the oneDNN kernels that ship in torch."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

_TYPICAL_ROWS = 16  # oneDNN chooses a weight layout for a batch size; any size then works
_SMALLEST_SIDE = 64  # below this, a product is over before oneDNN has set up
_MOST_KEPT_KEYS = 1536  # with more, attention weights are computed again in the backward pass, and not kept for it

_Adapter = tuple[Tensor, Tensor, float]
"""LoRA's down and up projections, and its scaling."""


def is_tuned(device: torch.device) -> bool:
    """Whether the tuning applies."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available()


def attends_by_products(layer: nn.Module, values: Tensor) -> bool:
    """A CPU's fused attention kernel gains nothing from bf16, and plain products take half its time.

    They round the scores to bf16, so they are not for keys with a bias, which can make every score large.
    """
    is_unbiased = getattr(getattr(layer, "config", None), "attention_bias", True) is False
    return is_unbiased and values.dtype == torch.bfloat16 and is_tuned(values.device)


def product_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, dropout: float) -> Tensor:
    """As transformers' eager attention, for (batch, heads, rows, dim) and an additive mask."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        weights = ((query * scale) @ key.mT).add_(mask).softmax(-1)
        return nn.functional.dropout(weights, dropout) @ value

    if query.requires_grad and key.size(2) > _MOST_KEPT_KEYS:
        return checkpoint(attend, query, key, value, use_reentrant=False)
    return attend(query, key, value)


def has_native_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def processor_name(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """Virtual machines give processors of any age the same name, so this adds what sets their speed apart."""
    described = cpuinfo.read_text(encoding="utf-8") if cpuinfo.exists() else ""
    generation = re.findall(r"^cpu (family)\s*: (\d+)\n(model)\s*: (\d+)$", described, re.MULTILINE)[:1]
    traits = [*map(" ".join, generation), torch.backends.cpu.get_cpu_capability(), *["bf16"] * has_native_bf16()]
    return f"{torch.cpu.get_capabilities().get('cpu_name', 'CPU')} ({', '.join(traits)})"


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
def packed_linears(model: nn.Module) -> Iterator[None]:
    """For inference: run linear layers from packed copies of their weights.

    The model's own weights are not written to, so they cannot drift. Does nothing off the CPU.
    """
    dtype = _compute_dtype(model)
    with ExitStack() as patches:
        for layer in _linear_layers(model) if dtype else ():
            patches.enter_context(replacing_forward(layer, _packed_forward(layer, dtype)))
        yield


@contextmanager
def fast_training(model: Any, bf16: bool) -> Iterator[None]:
    """For a forward pass and its backward pass. Does nothing off the CPU."""
    with ExitStack() as modes:
        if is_tuned(next(model.parameters()).device):
            for layer in _linear_layers(model):
                # ZeRO-3 gathers a weight only while its own module runs.
                if isinstance(layer, lora.Linear) and not hasattr(layer.weight, "ds_id"):
                    modes.enter_context(replacing_forward(layer, partial(_lora_in_place, layer)))
            if not bf16 and _mkl_is_slow():
                modes.enter_context(_OneDnnProducts())
            is_encoder = bool(getattr(model.config, "type_vocab_size", None))
            if bf16 and is_encoder and _mkl_is_slow():
                # For an encoder's short inputs, the fused kernel's backward pass takes as long as all the rest.
                modes.callback(model.set_attn_implementation, model.config._attn_implementation)
                model.set_attn_implementation("eager")
        yield


def _lora_in_place(layer: Any, inputs: Tensor) -> Tensor:
    """peft's own pass makes two copies of the input and three of the output, which costs as much as the products."""
    rows = inputs.flatten(0, -2)
    outputs = layer.base_layer(rows)
    for name in filter(layer.lora_A.__contains__, layer.active_adapters):
        down, up = (weights[name].weight.to(outputs.dtype) for weights in (layer.lora_A, layer.lora_B))
        outputs.addmm_(layer.lora_dropout[name](rows) @ down.T, up.T, alpha=layer.scaling[name])
    return outputs.unflatten(0, inputs.shape[:-1])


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


def _packed_forward(layer: Any, dtype: Any) -> Callable[[Tensor], Tensor]:
    """LoRA is merged only in float32. In bf16, most of its change to a weight would be lost to rounding."""
    weight, bias = layer.weight.detach().to(dtype), None if layer.bias is None else layer.bias.to(dtype)
    adapters = [
        (layer.lora_A[name].weight.to(dtype), layer.lora_B[name].weight.to(dtype), layer.scaling[name])
        for name in getattr(layer, "active_adapters", ())
        if name in layer.lora_A
    ]
    if dtype == torch.float32:
        for down, up, scaling in adapters:
            weight = torch.addmm(weight, up, down, alpha=scaling)
        adapters = []
    plain = partial(_linear, weight=_packed(weight), bias=bias)
    return partial(_with_adapters, plain, adapters) if adapters else plain


def _with_adapters(plain: Callable[[Tensor], Tensor], adapters: list[_Adapter], inputs: Tensor) -> Tensor:
    """The same arithmetic as in training."""
    rows = inputs.flatten(0, -2)
    outputs = plain(rows)
    for down, up, scaling in adapters:
        outputs.addmm_(rows.to(down.dtype) @ down.T, up.T, alpha=scaling)
    return outputs.unflatten(0, inputs.shape[:-1])


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.to(weight.dtype), weight, bias, "none", [], "")
