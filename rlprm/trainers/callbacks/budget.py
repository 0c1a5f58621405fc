"""How far a run has come: training until a budget is spent, with a learning rate that follows it, and the bar."""

from collections.abc import Callable, Mapping
from math import floor
from time import perf_counter
from typing import Any, Self

from accelerate.utils import gather_object
from pydantic import Field, model_validator
from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from rlprm.errors import UserError
from rlprm.runs.machine import device_seconds
from rlprm.settings import Settings
from rlprm.trainers.rl.checks import is_between_generations
from rlprm.trainers.rl.logs import RolloutLog

NOMINAL_UPDATES = 1_000_000
"""`max_steps` where the number of updates is not known. The learning rate's schedule is laid out over these."""

_KEPT_AS = "BudgetSeconds"
_SHOWN = ("accuracy", "eval_accuracy", "loss")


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


class Progress(TrainerCallback):
    """A bar on stderr, in place of transformers' own, which prints every log row to stdout."""

    def __init__(self, title: str) -> None:
        self._title, self._latest, self._bar = title, dict[str, float](), tqdm(disable=True)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        hidden = not state.is_world_process_zero or args.disable_tqdm
        total = None if state.max_steps == NOMINAL_UPDATES else state.max_steps
        self._bar = tqdm(desc=self._title, initial=state.global_step, total=total, disable=hidden, mininterval=2)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._latest |= {name: logs[name] for name in _SHOWN if logs.get(name) is not None}
        self._bar.set_postfix(self._latest, refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()


def show_progress(trainer: Trainer, title: str) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(Progress(title))
