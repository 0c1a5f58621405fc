"""The short supervised runs that prepare for RL, on one device."""

from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from rlprm.trainers.progress import show_progress


def fit(
    title: str,
    model: nn.Module,
    examples: Sequence[Any],
    collate: Callable[[list[Any]], dict[str, Any]],
    loss: Callable[..., torch.Tensor] | None = None,
    **arguments: Any,
) -> None:
    """Train in place. `loss` is a `compute_loss_func` and `arguments` are `TrainingArguments`, as in transformers."""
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
        trainer = Trainer(model, args, data_collator=collate, train_dataset=examples, compute_loss_func=loss)
        show_progress(trainer, title)
        trainer.train()
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
