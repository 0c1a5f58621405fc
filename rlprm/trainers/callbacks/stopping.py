"""Stopping early: on request, or when validation brings no new best. The best policy is kept."""

import json
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from transformers import Trainer, TrainerCallback

from rlprm.errors import StoppedError
from rlprm.runs.atomic import publish, staging
from rlprm.runs.machine import launcher_of_lone_process, on_stop_signals
from rlprm.trainers.rl.checks import is_between_generations

logger = logging.getLogger(__name__)

STOP_FILE, _NOTE = "STOP", "validation.json"
_PATIENCE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"


class StopOnRequest(TrainerCallback):
    """A request is SIGTERM or Ctrl-C on any rank, or a file called STOP in the run's folder.

    The run stops at the next point from which it resumes exactly.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._signal: int | None = None
        self._status: int | None = None
        """What to exit with, once the checkpoint that is under way is saved."""
        # `accelerate launch` does not pass SIGTERM on to a lone process: it dies, and leaves that running.
        self._launcher = launcher_of_lone_process()

    @contextmanager
    def listening(self) -> Iterator[None]:
        if os.environ.get("RANK") == "0" and "TORCHELASTIC_RUN_ID" in os.environ and _PATIENCE not in os.environ:
            logger.info(
                "To stop with a checkpoint: touch %s. After a signal, the launcher waits only 30 s unless %s is set.",
                self._folder / STOP_FILE,
                _PATIENCE,
            )
        with on_stop_signals(self._note):
            yield

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not is_between_generations(args, state.global_step) or control.should_training_stop:
            return
        if statuses := [status for status in gather_object([self._asked()]) if status is not None]:
            self._status = max(statuses)
            control.should_save = control.should_log = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._status is not None and not control.should_training_stop:
            (self._folder / STOP_FILE).unlink(missing_ok=True)
            raise StoppedError(
                f"update {state.global_step} is saved. To go on, launch {self._folder / 'recipe.yaml'} with --resume.",
                self._status,
            )

    def _asked(self) -> int | None:
        if self._launcher and os.getppid() != self._launcher.pid:
            self._signal = self._signal or signal.SIGTERM
        return 128 + self._signal if self._signal else 0 if (self._folder / STOP_FILE).exists() else None

    def _note(self, number: int, _: Any) -> None:
        if self._signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal = number
        logger.warning("Stopping after this generation batch, with a checkpoint. A second Ctrl-C stops at once.")


class KeepBest(TrainerCallback):
    """It has no state: the best so far is noted beside its weights, and a checkpoint restores the trainer's history."""

    def __init__(self, trainer: Trainer, folder: Path, patience: int | None) -> None:
        self._trainer, self._folder, self._patience = trainer, folder, patience

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        accuracies = [row["eval_accuracy"] for row in state.log_history if "eval_accuracy" in row]
        (best,) = broadcast_object_list([read_best(self._folder) if state.is_world_process_zero else None])
        if best is None or accuracies[-1] > best["validation_accuracy"]:
            note = {"update": state.global_step, "validation_accuracy": accuracies[-1]}
            save_policy(self._trainer, self._folder, note)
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
