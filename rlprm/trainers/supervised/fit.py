"""Supervised training, on one device or under the launcher's ranks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from rlprm.models.linears import fast_training
from rlprm.runs.ranks import suit_deepspeed_to_device
from rlprm.trainers.callbacks.progress import show_progress

COMMON_ARGUMENTS = {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False, "disable_tqdm": False}
"""Of every trainer's config."""
_LARGE = 10**9

BatchLoss = Callable[[Any, list[Any]], torch.Tensor]
"""From the model, which may be wrapped for distributed training, and a batch of examples."""


class _Trainer(Trainer):
    batch_loss: BatchLoss

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        with self.accelerator.autocast():
            return self.batch_loss(model, inputs["examples"])


def fit(
    title: str, model: nn.Module, examples: Sequence[Any], batch_loss: BatchLoss, settings: Any, **arguments: Any
) -> None:
    """Train in place. `settings` has `epochs`, `batch_size` and `learning_rate`; `arguments` are transformers'."""
    with TemporaryDirectory() as scratch:
        args = TrainingArguments(
            num_train_epochs=settings.epochs,
            per_device_train_batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            output_dir=scratch,
            save_strategy="no",
            report_to="none",
            use_cpu=not torch.cuda.is_available(),
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            logging_steps=10,
            activation_checkpointing=torch.cuda.is_available() and sum(map(torch.numel, model.parameters())) > _LARGE,
            **COMMON_ARGUMENTS,
            **arguments,
        )
        args._n_gpu = min(args.n_gpu, 1)  # with no launcher, DataParallel would cut a packed row apart
        suit_deepspeed_to_device(args)
        # DeepSpeed casts and partitions a model for good, so it gets a copy.
        trained = deepcopy(model) if args.deepspeed_plugin else model
        trainer = _Trainer(trained, args, data_collator=lambda batch: {"examples": batch}, train_dataset=examples)
        trainer.batch_loss = batch_loss
        show_progress(trainer, title)
        with nullcontext() if args.deepspeed_plugin else fast_training(model, args.bf16):
            trainer.train()
        if trained is not model:
            _copy_weights(trained, model)
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)


def _copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Every rank must call it."""
    from deepspeed.utils import safe_get_full_fp32_param

    for trained, original in zip(source.parameters(), target.parameters(), strict=True):
        if original.requires_grad:
            whole = safe_get_full_fp32_param(trained)
            original.data.copy_(trained if whole is None else whole)
