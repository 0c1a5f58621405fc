"""Updates that have nothing to learn from."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from transformers import TrainerCallback


class SkipIdleUpdates(TrainerCallback):
    """Given gradients of zero, Adam's momentum and weight decay would still move the weights.

    An optimiser passes over a weight that has no gradient, so an idle update hides them all during its step. That
    holds under DeepSpeed too, which takes the step inside its backward call and must not lose count of it.
    """

    def __init__(self) -> None:
        self.has_signal = False
        """For the trainer to set, on every rank alike, before the update's last backward pass."""
        self._hidden: dict[Tensor, Tensor | None] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper, and then ZeRO's
            optimizer = optimizer.optimizer
        self._hooks = optimizer.register_step_pre_hook(self._hide), optimizer.register_step_post_hook(self._restore)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.has_signal = False

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        for hook in self._hooks:
            hook.remove()

    def _hide(self, optimizer: Optimizer, *_: Any) -> None:
        for group in () if self.has_signal else optimizer.param_groups:
            for weight in group["params"]:
                self._hidden.setdefault(weight, weight.grad)
                weight.grad = None

    def _restore(self, *_: Any) -> None:
        """With offload, ZeRO keeps its gradients' buffers from one update to the next."""
        while self._hidden:
            weight, gradient = self._hidden.popitem()
            weight.grad = gradient
