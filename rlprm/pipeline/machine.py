"""What a dry run elsewhere cannot check, and would otherwise fail only after the stages."""

import logging
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from trl.generation import vllm_generation

from rlprm.errors import LESS_MEMORY, UserError
from rlprm.pipeline.job import Job
from rlprm.pipeline.layout import Layout

logger = logging.getLogger(__name__)

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_machine(job: Job) -> None:
    if job.args.use_vllm and not vllm_generation.is_vllm_available():
        raise UserError("trainer.use_vllm needs vLLM, in server mode too. Install rlprm[vllm].")
    for spec in job.recipe.rewards:
        if spec.prm:
            spec.prm.placement.check()
    _check_memory(job)


def _check_memory(job: Job) -> None:
    """The system ends a process that outgrows the host's memory without a word, so this speaks beforehand."""
    try:
        estimate = job.memory(Layout.launched(job.args))
    except (ValueError, AttributeError):  # an architecture whose sizes are not known
        return
    weights, there = estimate.resident["the policy"], _capacity()
    is_as_estimated = not job.recipe.trainer.get("model_init_kwargs")  # which may quantise the model, or spread it
    if weights > there and is_as_estimated:
        raise UserError(
            f"The weights of {job.recipe.model} take {weights / 1e9:.1f} GB, and there are {there / 1e9:.1f} GB of "
            "memory. Choose a smaller model, or shard it over GPUs with launch/zero3.yaml."
        )
    if estimate.tensors > there:
        logger.warning(
            "This may need %.1f GB, of %.1f. If it is killed: %s", estimate.tensors / 1e9, there / 1e9, LESS_MEMORY
        )


def _capacity() -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    limits = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
