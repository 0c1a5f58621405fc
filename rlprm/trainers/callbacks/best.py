"""Keeping the policy that did best on validation, and stopping when none has for a while."""

import json
import logging
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainerCallback

from rlprm.runs.atomic import publish, staging

logger = logging.getLogger(__name__)

_NOTE = "validation.json"


class KeepBest(TrainerCallback):
    """It has no state: the best so far is noted beside its weights, and a checkpoint restores the trainer's history."""

    def __init__(self, trainer: Trainer, folder: Path, patience: int | None) -> None:
        self._trainer, self._folder, self._patience = trainer, folder, patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        accuracies = [row["eval_accuracy"] for row in state.log_history if "eval_accuracy" in row]
        (best,) = broadcast_object_list([read_best(self._folder) if state.is_world_process_zero else None])
        if best is None or accuracies[-1] > best["validation_accuracy"]:
            save_policy(
                self._trainer, self._folder, {"update": state.global_step, "validation_accuracy": accuracies[-1]}
            )
        since_best = len(accuracies) - 1 - accuracies.index(max(accuracies))
        if self._patience is not None and since_best >= self._patience:
            logger.info("Stopping early: %d validations brought no new best.", since_best)
            control.should_training_stop = True


def read_best(folder: Path) -> dict[str, Any] | None:
    return json.loads((folder / _NOTE).read_text()) if (folder / _NOTE).exists() else None


def save_policy(trainer: Trainer, folder: Path, validation: dict[str, Any] | None = None) -> None:
    """Every rank must call it."""
    trainer.save_model(str(staging(folder)), _internal_call=True)  # the flag keeps it from pushing to the hub
    if trainer.args.should_save:
        if validation:
            (staging(folder) / _NOTE).write_text(json.dumps(validation))
        publish(folder)
