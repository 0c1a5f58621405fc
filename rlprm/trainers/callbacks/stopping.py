"""Ending a run: when its budget is spent, on request, or when validation brings no new best, which is kept."""

import json
import logging
import os
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import floor, inf
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from accelerate.utils import broadcast_object_list, gather_object
from pydantic import Field, model_validator
from transformers import Trainer, TrainerCallback

from rlprm.errors import StoppedError, UserError
from rlprm.runs.machine import device_seconds, launcher_of_lone_process, on_stop_signals
from rlprm.runs.storage import publish, staging
from rlprm.settings import Settings
from rlprm.trainers.rl.inputs import is_between_generations
from rlprm.trainers.rl.logs import RolloutLog

logger = logging.getLogger(__name__)

STOP_FILE, _NOTE = "STOP", "validation.json"
_PATIENCE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
NOMINAL_UPDATES = 1_000_000
"""`max_steps` where the number of updates is not known. The learning rate's schedule is laid out over these."""
_KEPT_AS = "BudgetSeconds"


class Budget(Settings):
    tokens: int | None = Field(default=None, gt=0)
    """That the policy samples in training, on all ranks."""
    updates: int | None = Field(default=None, gt=0)
    seconds: float | None = Field(default=None, gt=0)
    """Of sampling, scoring and updating. Loading, validation and saving are free."""
    validations: int = Field(default=4, gt=0)
    """At equal parts of the budget, the last at its end."""

    @model_validator(mode="after")
    def _has_one_limit(self) -> Self:
        if len(self._limits()) != 1:
            raise ValueError("give exactly one of `tokens`, `updates` and `seconds`")
        return self

    @property
    def limit(self) -> tuple[str, float]:
        """Its unit and amount."""
        return next(iter(self._limits().items()))

    def _limits(self) -> dict[str, float]:
        return self.model_dump(exclude={"validations"}, exclude_none=True)

    def trainer_arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the budget decides."""
        if not self.updates and (given.get("warmup_steps") or 0) >= 1:
            raise UserError("With a budget in tokens or seconds, give trainer.warmup_steps as a share, such as 0.1.")
        return {"max_steps": self.updates or NOMINAL_UPDATES, "eval_strategy": "no", "eval_steps": None}


class SpendBudget(TrainerCallback):
    """The generation batch that crosses the limit is trained on, so a run overshoots by less than one batch."""

    def __init__(self, budget: Budget, log: RolloutLog, validates: bool) -> None:
        self._budget, self._log, self._validates = budget, log, validates
        self._spent = self._settled = self._seconds = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        self._seconds = state.stateful_callbacks.get(_KEPT_AS, 0.0)
        self._spent = self._settled = self._share_spent(state)
        if self._settled >= 1:  # resumed from the checkpoint at its end
            state.max_steps = state.global_step
        if not self._budget.updates:
            self._steer(getattr(lr_scheduler, "scheduler", lr_scheduler))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._step_began = perf_counter(), device_seconds()

    def on_rollouts(self, args: Any, state: Any, records: Any) -> None:
        self._spent = self._share_spent(state)  # the scheduler steps before `on_step_end`

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        ranks = gather_object([(perf_counter() - self._step_began[0], device_seconds() - self._step_began[1])])
        self._log.note({"seconds/devices": sum(used for _, used in ranks)})
        self._seconds += max(waited for waited, _ in ranks)
        state.stateful_callbacks[_KEPT_AS] = self._seconds
        if not is_between_generations(args, state.global_step):
            return
        before, self._settled = self._settled, self._share_spent(state)
        parts = self._budget.validations
        if floor(self._settled * parts + 1e-9) > floor(before * parts + 1e-9):
            control.should_evaluate, control.should_log = self._validates, True
        if self._settled >= 1:
            control.should_training_stop = True
            control.should_save = args.save_strategy != "no"

    def _share_spent(self, state: Any) -> float:
        unit, amount = self._budget.limit
        tokens = self._log.token_counts["sampled_tokens"]
        return {"tokens": tokens, "updates": state.global_step, "seconds": self._seconds}[unit] / amount

    def _steer(self, scheduler: Any) -> None:
        """Has the schedule read its place from the budget, and not from the count of updates."""
        if not hasattr(scheduler, "lr_lambdas"):
            raise UserError("This trainer.lr_scheduler_type cannot follow a budget. Use constant, linear or cosine.")

        def following(shape: Callable[[int], float]) -> Callable[[int], float]:
            return lambda _update: shape(round(min(self._spent, 1) * NOMINAL_UPDATES))

        scheduler.lr_lambdas = list(map(following, scheduler.lr_lambdas))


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
        """By accuracy; or, where validation has no gold answers, by its reward."""
        metric = "accuracy" if any("eval_accuracy" in row for row in state.log_history) else "reward"
        if f"eval_{metric}" not in state.log_history[-1]:
            return
        scores = [row[f"eval_{metric}"] for row in state.log_history if f"eval_{metric}" in row]
        (best,) = broadcast_object_list([read_best(self._folder) if state.is_world_process_zero else None])
        if best is None or scores[-1] > best.get(f"validation_{metric}", -inf):
            save_policy(self._trainer, self._folder, {"update": state.global_step, f"validation_{metric}": scores[-1]})
        since_best = len(scores) - 1 - scores.index(max(scores))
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
