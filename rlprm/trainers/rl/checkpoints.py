"""What a trainer keeps: heads that are trained with the policy, and checkpoints that appear whole or not at all."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import trl
from more_itertools import partition
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.trainer_utils import get_last_checkpoint, rotate_checkpoints

from rlprm.errors import RunError
from rlprm.models.heads import Head
from rlprm.rewards.base import Learner
from rlprm.runs.storage import flush, staging


class CheckpointingTrainer(trl.GRPOTrainer):
    heads: tuple[Head, ...] = ()
    learners: Mapping[str, Learner] = {}
    """By the names of their rewards."""
    _staged_run: Path | None = None

    def add_head(self, head: Head) -> None:
        setattr(self.model, head.name, head.module.to(self.model.device))
        self.heads += (head,)

    @contextmanager
    def without_heads(self) -> Iterator[None]:
        """For code that expects the policy's own weights and no others."""
        for head in self.heads:
            delattr(self.model, head.name)
        try:
            yield
        finally:
            for head in self.heads:
                setattr(self.model, head.name, head.module)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        found = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        for name, learner in self.learners.items() if found else ():
            learner.load(Path(str(found), "rewards", name))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Each head's weights get groups of their own, at its learning rate."""
        if self.optimizer is None:
            groups = super().create_optimizer(model).param_groups
            for head in self.heads:
                own = set(head.module.parameters())
                for group in list(groups):
                    group["params"], moved = map(list, partition(own.__contains__, group["params"]))
                    groups.append({**group, "params": moved, "lr": head.learning_rate})
                groups[:] = [group for group in groups if group["params"]]
        return self.optimizer

    def require_finite(self, values: list[Tensor], what: str) -> None:
        """A collective call, so that every rank stops together."""
        faults = torch.stack([(~each.isfinite()).any().to(self.accelerator.device) for each in values]).sum()
        if self.accelerator.reduce(faults, "sum"):
            raise RunError(
                f"{what} not finite, after {self.state.global_step} updates. Lower the learning rate, or avoid "
                f"float16. {self._what_is_left()}"
            )

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        trained = (weight for weight in self.model.parameters() if weight.requires_grad)
        self.require_finite([getattr(weight, "ds_tensor", weight) for weight in trained], "The weights are")
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        if not self.args.should_save:
            return
        folder, prefixes = Path(output_dir or self.args.output_dir), tuple(f"{head.name}." for head in self.heads)
        state = self.model.state_dict() if state_dict is None else state_dict
        super()._save(output_dir, {name: weight for name, weight in state.items() if not name.startswith(prefixes)})
        for head in self.heads if state else ():  # with none, ZeRO-3 was told to keep the weights in its own files
            weights = {name: state[f"{head.name}.{name}"].contiguous() for name in head.trained}
            save_file(weights, folder / head.file, head.metadata)
        for name, learner in self.learners.items():
            learner.save(folder / "rewards" / name)

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        """Not called under DeepSpeed, whose own checkpoint holds the heads."""
        for head in self.heads:
            head.restore(checkpoint)
        with self.without_heads():  # or transformers would report their weights as missing
            super()._load_from_checkpoint(checkpoint, model)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        """transformers and DeepSpeed write into a hidden folder, which is renamed once every rank has finished."""
        run, name = Path(self._get_output_dir(trial)), f"checkpoint-{self.state.global_step}"
        staged, is_writer = staging(run / "checkpoint"), self.args.should_save
        if is_writer:
            shutil.rmtree(staged, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        self._staged_run = staged
        try:
            super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
        except (OSError, RuntimeError, SafetensorError) as error:
            free = shutil.disk_usage(run).free
            shutil.rmtree(staged, ignore_errors=True)
            raise RunError(
                f"Cannot write {run / name}: {str(error).strip().partition(chr(10))[0]}. Its disk had {free >> 20:,} "
                f"MiB free. {self._what_is_left()}"
            ) from error
        finally:
            self._staged_run = None
        if self.state.best_global_step:
            self.state.best_model_checkpoint = str(run / f"checkpoint-{self.state.best_global_step}")
        if is_writer:
            self.state.save_to_json(str(staged / name / "trainer_state.json"))
            flush(staged / name)
            if (run / name).exists():
                (run / name).rename(staged / "replaced")
            (staged / name).rename(run / name)
            shutil.rmtree(staged)
            rotate_checkpoints(str(run), self.args.save_total_limit, self.state.best_model_checkpoint)
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            super()._push_from_checkpoint(str(run / name))

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staged_run or super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Put off until the checkpoint has its name."""

    def _what_is_left(self) -> str:
        last = get_last_checkpoint(self.args.output_dir)
        return f"The last good checkpoint is {last}." if last else "There is no checkpoint yet."
