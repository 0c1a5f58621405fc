"""The processes of one job."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list

from rlprm.errors import UserError

Result = TypeVar("Result")


def start_deepspeed_on_cpu() -> None:
    """accelerate starts DeepSpeed's backend only where there is a GPU."""
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true" and not torch.cuda.is_available():
        import deepspeed

        deepspeed.init_distributed("gloo")


def suit_deepspeed_to_device(args: Any) -> None:
    """With offload, DeepSpeed compiles an optimiser of its own. That is an AdamW, and is meant for GPUs' hosts."""
    if args.deepspeed_plugin and (args.use_cpu or "adamw" not in str(args.optim).lower()):
        args.deepspeed_plugin.deepspeed_config.setdefault("zero_force_ds_cpu_optimizer", False)


def join_ranks() -> PartialState:
    start_deepspeed_on_cpu()
    return PartialState(cpu=not torch.cuda.is_available())


def on_main(work: Callable[[], Result]) -> Result:
    """The first rank does the work, and its result or its refusal reaches every rank."""
    outcome: Any = None
    if PartialState().is_main_process:
        try:
            outcome = work()
        except UserError as error:
            outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
