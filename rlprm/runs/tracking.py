"""Logging a run to its folder and to W&B."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import wandb
from transformers import TrainerCallback

from rlprm.errors import StoppedError
from rlprm.runs.folder import METRICS, ROLLOUTS, RunFolder
from rlprm.runs.storage import write_text
from rlprm.settings import Settings

logger = logging.getLogger(__name__)

_TABLE_ROWS = 16
_TABLE_EVERY = 10  # generation batches; each table is a file of its own
_TABLE_COLUMNS = ["update", "problem", "question", "gold", "completion", "correct", "rewards", "step_advantages"]


class WandbSettings(Settings):
    """Where the run is filed. Unset fields are left to W&B's own environment variables."""

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: list[str] = []


@contextmanager
def start_wandb(folder: RunFolder, settings: WandbSettings, name: str, config: dict[str, Any]) -> Iterator[Any]:
    """Online when logged in and otherwise offline, without a prompt. A resumed run keeps its id."""
    id_file = folder.path / "wandb_id"
    options = {
        **settings.model_dump(),
        "project": settings.project or os.environ.get("WANDB_PROJECT", "rlprm"),
        "id": id_file.read_text() if id_file.exists() else None,
        "name": name,
        "dir": folder.path,
        "config": config,
        "settings": wandb.Settings(console="off", quiet=True),
    }
    try:
        mode = _mode()
        run = wandb.init(mode=mode, resume="allow" if mode == "online" else None, **options)
    except wandb.Error as error:
        logger.warning("Logging to W&B offline, because it cannot be reached: %s", error)
        run = wandb.init(mode="offline", **options)
    write_text(id_file, run.id)
    run.define_metric("*", step_metric="update")  # W&B drops rows whose own step goes back, as it does on resuming
    try:  # as a context manager, W&B's run would print a traceback for any error
        yield run
    except BaseException as error:
        run.finish(exit_code=0 if isinstance(error, StoppedError) else 1)
        raise
    run.finish()


def _mode() -> Any:
    asked = wandb.setup().settings.mode  # WANDB_MODE, or `wandb offline`
    return asked if asked in ("offline", "disabled") or wandb.login(prompt=False, verify=False) else "offline"


class Tracker(TrainerCallback):
    """For the main process alone."""

    def __init__(self, folder: RunFolder, wandb_run: Any = None) -> None:
        self._folder = folder
        self._run = wandb_run
        self._batches = 0

    def log(self, update: int, metrics: dict[str, Any]) -> None:
        row = {"update": update, **metrics}
        self._folder.append(METRICS, [row])
        if self._run is not None:
            self._run.log(row)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if "train_runtime" not in logs:  # transformers' closing row, which summary.json replaces
            self.log(state.global_step, logs)

    def on_rollouts(self, args: Any, state: Any, records: Sequence[dict[str, Any]]) -> None:
        update = state.global_step + 1
        self._folder.append(ROLLOUTS, ({"update": update, **record} for record in records))
        if self._run is not None and self._batches % _TABLE_EVERY == 0:
            rows = [[update, *_table_cells(record)] for record in records[:_TABLE_ROWS]]
            self._run.log({"update": update, "rollouts": wandb.Table(columns=_TABLE_COLUMNS, data=rows)})
        self._batches += 1


def _table_cells(record: dict[str, Any]) -> list[str]:
    """All as text: a W&B column of mixed types raises."""
    steps = record["steps"]
    rewards = ", ".join(f"{name} {score:.2f}" for name, score in record["rewards"].items() if score is not None)
    advantages = ", ".join(f"{step['advantage']:+.2f}" for step in steps)
    completion = "".join(step["text"] for step in steps)
    cells = [record["problem"], record["question"], record["gold"], completion, record["correct"], rewards, advantages]
    return list(map(str, cells))
