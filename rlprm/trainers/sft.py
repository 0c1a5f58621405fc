"""The warm start: supervised training on gold solutions, so that the policy writes steps and an answer."""

import random
from collections.abc import Sequence

from pydantic import Field
from transformers import DataCollatorForSeq2Seq, PreTrainedModel

from rlprm.errors import UserError
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.settings import Settings
from rlprm.trainers.supervised import fit
from rlprm.types import Problem

_IGNORED = -100


class WarmStartSettings(Settings):
    examples: int = Field(64, gt=0)
    """At most this many training problems are drawn."""
    epochs: int = Field(1, gt=0)
    batch_size: int = Field(4, gt=0)
    learning_rate: float = Field(1e-3, gt=0)


def choose_demonstrations(problems: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Problems with a gold derivation. One without would teach the policy to skip its steps."""
    worked = list({id(problem): problem for problem in problems if problem.reference.steps}.values())
    if not worked:
        raise UserError("warm_start: no training problem has gold `steps`. Add some, or set `warm_start` to null.")
    return random.Random(seed).sample(worked, min(count, len(worked)))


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
    examples = []
    for problem in problems:
        prompt, solution = prompter.encode(prompter.prompt(problem)), prompter.demonstration(problem, steps)
        examples.append({"input_ids": [*prompt, *solution], "labels": [*[_IGNORED] * len(prompt), *solution]})
    fit(
        "Warm start",
        model,
        examples,
        DataCollatorForSeq2Seq(prompter.tokenizer, label_pad_token_id=_IGNORED),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        seed=seed,
        bf16=bf16,
    )
