"""Keeping the policy that did best on validation, and stopping when none has for a while."""

import logging
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from rlprm.runs.atomic import publish, staging

logger = logging.getLogger(__name__)


class KeepBest(TrainerCallback):
    """Reads the trainer's own history, which a checkpoint restores, and so has no state."""

    def __init__(self, trainer: Trainer, folder: Path, patience: int | None) -> None:
        self._trainer, self._folder, self._patience = trainer, folder, patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        accuracies = [row["eval_accuracy"] for row in validations(state)]
        since_best = len(accuracies) - 1 - accuracies.index(max(accuracies))
        if since_best == 0:
            save_policy(self._trainer, self._folder)
        elif self._patience is not None and since_best >= self._patience:
            logger.info("Stopping early: %d validations brought no new best.", since_best)
            control.should_training_stop = True


def validations(state: Any) -> list[dict[str, Any]]:
    return [row for row in state.log_history if "eval_accuracy" in row]


def save_policy(trainer: Trainer, folder: Path) -> None:
    """Every rank must call it."""
    trainer.save_model(str(staging(folder)), _internal_call=True)  # the flag keeps it from pushing to the hub
    if trainer.args.should_save:
        publish(folder)
