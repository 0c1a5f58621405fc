"""The warm start: supervised training on gold solutions, so that the policy writes steps and an answer."""

import random
import re
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor
from transformers import PreTrainedModel
from trl.trainer.utils import pad

from rlprm.errors import UserError
from rlprm.models.attention import enable_sharing, obstacle_to_sharing
from rlprm.models.logprobs import packed_logprobs
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.settings import Settings
from rlprm.trainers.supervised import fit
from rlprm.types import Problem

_IGNORED = -100

Example = tuple[tuple[int, ...], tuple[int, ...]]
"""The tokens of a prompt and of its solution."""


class WarmStartSettings(Settings):
    examples: int = Field(default=64, gt=0)
    """At most this many training problems are drawn."""
    epochs: int = Field(default=1, gt=0)
    batch_size: int = Field(default=4, gt=0)
    learning_rate: float = Field(default=1e-3, gt=0)


def choose_demonstrations(problems: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Problems with a gold derivation, since one without would teach the policy to skip its steps.

    They are drawn at even spaces from a list sorted by wording, so that even a few cover the kinds of derivation.
    """
    worked = list({id(problem): problem for problem in problems if problem.reference.steps}.values())
    if not worked:
        raise UserError("warm_start: no training problem has gold `steps`. Add some, or set `warm_start` to null.")
    rng = random.Random(seed)
    rng.shuffle(worked)
    worked.sort(key=lambda problem: re.sub(r"[\d.]", "", "".join(problem.reference.steps)))
    count, offset = min(count, len(worked)), rng.random()
    return [worked[int((index + offset) * len(worked) / count)] for index in range(count)]


def fine_tune(
    model: PreTrainedModel,
    prompter: Prompter,
    steps: StepSettings,
    problems: Sequence[Problem],
    settings: WarmStartSettings,
    *,
    seed: int,
    bf16: bool,
) -> None:
    examples = [
        (prompter.encode(prompter.prompt(problem)), prompter.demonstration(problem, steps)) for problem in problems
    ]
    packs = obstacle_to_sharing(model) is None
    if packs:
        enable_sharing(model)
    fit(
        "Warm start",
        model,
        examples,
        _packed_loss if packs else _plain_loss,
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        seed=seed,
        bf16=bf16,
    )


def _packed_loss(model: PreTrainedModel, batch: list[Example]) -> Tensor:
    prompts, solutions = zip(*batch, strict=True)
    logprobs, _ = packed_logprobs(model, prompts, solutions, width=max(map(len, solutions)))
    return -logprobs.sum() / sum(map(len, solutions))


def _plain_loss(model: PreTrainedModel, batch: list[Example]) -> Tensor:
    """Padding is on the right, where no real token sees it."""
    ids = pad([torch.tensor(prompt + solution) for prompt, solution in batch])
    labels = pad([torch.tensor((_IGNORED,) * len(prompt) + solution) for prompt, solution in batch], _IGNORED)
    return model(input_ids=ids.to(model.device), labels=labels.to(model.device)).loss
