"""CUDA graphs. Decoding one token launches many small kernels, and a graph launches them all at once."""

import os
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from transformers import PreTrainedModel


def is_wanted() -> bool:
    """CUDA graphs and FlexAttention have not run on a GPU yet, so users ask for them."""
    return os.environ.get("RLPRM_FAST_GPU") == "1"


def can_record(model: PreTrainedModel) -> bool:
    """Quantised layers, and layers on other devices, wait for the host in the middle of a pass."""
    if not is_wanted() or model.device.type != "cuda" or getattr(model, "is_quantized", False):
        return False
    return all(weight.device == model.device for weight in model.parameters())


class Replay:
    """Records `function` at the first call, and afterwards runs its kernels again on inputs of the same shapes.

    Every other tensor that the function reads must stay where it is. Its Python code runs only once.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> Tensor:
        with torch.cuda.device(inputs[0].device):
            if not self._inputs:
                self._inputs, self._graph = [each.clone() for each in inputs], torch.cuda.CUDAGraph()
                # NCCL's watchdog thread goes on asking about its own work meanwhile.
                with torch.cuda.graph(self._graph, stream=_stream(inputs[0].device), capture_error_mode="thread_local"):
                    self._output = self._function(*self._inputs)
            for recorded, given in zip(self._inputs, inputs, strict=True):
                recorded.copy_(given)
            self._graph.replay()
        return self._output.clone()


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """torch's own is on whichever GPU recorded first, and would miss the kernels of a model on another."""
    return torch.cuda.Stream(device)


def to_device(values: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Without waiting for the kernels in the device's queue."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)
