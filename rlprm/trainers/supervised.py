"""The short supervised runs that prepare for RL, on one device."""

from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from rlprm.models.cpu import fast_training
from rlprm.trainers.progress import show_progress

Example = TypeVar("Example")


class _Trainer(Trainer):
    batch_loss: Callable[[nn.Module, Any], torch.Tensor]

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> torch.Tensor:
        with self.accelerator.autocast():
            return self.batch_loss(model, inputs["examples"])


def fit(
    title: str,
    model: nn.Module,
    examples: Sequence[Example],
    batch_loss: Callable[[Any, list[Example]], torch.Tensor],
    **arguments: Any,
) -> None:
    """Train in place. `arguments` are transformers' `TrainingArguments`."""
    with TemporaryDirectory() as scratch:
        args = TrainingArguments(
            output_dir=scratch,
            save_strategy="no",
            report_to="none",
            use_cpu=not torch.cuda.is_available(),
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            disable_tqdm=False,
            logging_steps=10,
            **arguments,
        )
        trainer = _Trainer(model, args, data_collator=lambda batch: {"examples": batch}, train_dataset=examples)
        trainer.batch_loss = batch_loss
        show_progress(trainer, title)
        with fast_training(model, args.bf16):
            trainer.train()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
