"""A progress bar on stderr, in place of transformers' own, which prints every log row to stdout."""

from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, Trainer

from rlprm.trainers.callbacks.stopping import NOMINAL_UPDATES

_SHOWN = ("accuracy", "eval_accuracy", "loss")


class Progress(ProgressCallback):
    def __init__(self, title: str) -> None:
        super().__init__()
        self._title, self._latest = title, dict[str, float]()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        hidden = not state.is_world_process_zero or args.disable_tqdm
        total = None if state.max_steps == NOMINAL_UPDATES else state.max_steps
        self.current_step = done = state.global_step
        self.training_bar = tqdm(desc=self._title, initial=done, total=total, disable=hidden, mininterval=2)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        self._latest |= {name: logs[name] for name in _SHOWN if logs.get(name) is not None}
        if self.training_bar is not None:
            self.training_bar.set_postfix(self._latest, refresh=False)


def show_progress(trainer: Trainer, title: str) -> None:
    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(Progress(title))
