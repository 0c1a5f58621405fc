"""What RL starts from: the warm start and the PRMs. Each is trained once for its inputs, and cached."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers

from rlprm.knowledge.base import load_knowledge
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.models.loading import load_policy, load_tokenizer
from rlprm.pipeline.recipe import Recipe
from rlprm.pipeline.rewards import PrmSpec
from rlprm.pipeline.tools import build_tools
from rlprm.pipeline.trainer_config import model_options, trainer_arguments
from rlprm.rollout.prompts import Prompter
from rlprm.runs.cache import cached, fingerprint
from rlprm.trainers.prm import PrmTraining, train_prm
from rlprm.trainers.sft import Example, choose_demonstrations, fine_tune, make_examples
from rlprm.types import LabelledTrace, Passage, Problem

_LAUNCHER_VARIABLES = ("ACCELERATE_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE")


def make_prompter(recipe: Recipe) -> Prompter:
    tokenizer = load_tokenizer(recipe.model, model_options(recipe)["trust_remote_code"])
    template_options = recipe.trainer.get("chat_template_kwargs")
    return Prompter(tokenizer, recipe.system_prompt, template_options, build_tools(recipe.tools), recipe.tools)


def starting_policy(recipe: Recipe, problems: Sequence[Problem]) -> str:
    """The folder of the warm start, or the recipe's own model if it has none."""
    if recipe.warm_start is None:
        return recipe.model
    demonstrations = choose_demonstrations(problems, recipe.warm_start.examples, recipe.seed)
    examples = make_examples(make_prompter(recipe), recipe.steps, demonstrations)
    inputs = [
        recipe.model_dump(include={"seed", "lora", "warm_start"}),
        [fingerprint(recipe.model), model_options(recipe), trainer_arguments(recipe)["bf16"]],
        examples,
    ]
    return str(_stage("warm-start", inputs, partial(_warm_start, recipe, examples)))


def prm_folder(spec: PrmSpec, problems: Sequence[Problem]) -> Path:
    if spec.path:
        return Path(spec.path)
    settings = spec.training
    traces = corrupted_traces(problems, settings.traces, settings.seed)
    knowledge = load_knowledge(spec.knowledge) if spec.knowledge else []
    inputs = [settings.model_dump(), fingerprint(settings.backbone), [*map(asdict, traces), *map(asdict, knowledge)]]
    return _stage("prm", inputs, partial(_train_prm, traces, knowledge, settings))


def _warm_start(recipe: Recipe, examples: list[Example], folder: Path) -> None:
    assert recipe.warm_start is not None
    transformers.set_seed(recipe.seed)
    model = load_policy(recipe.model, recipe.lora, model_options(recipe))
    bf16 = trainer_arguments(recipe)["bf16"]
    fine_tune(model, examples, recipe.warm_start, seed=recipe.seed, bf16=bf16)
    model.save_pretrained(folder)
    load_tokenizer(recipe.model, model_options(recipe)["trust_remote_code"]).save_pretrained(folder)


def _train_prm(traces: list[LabelledTrace], knowledge: list[Passage], settings: PrmTraining, folder: Path) -> None:
    train_prm(traces, knowledge, settings).save(folder)


def _stage(kind: str, inputs: list[Any], build: Callable[[Path], None]) -> Path:
    launched = "LOCAL_RANK" in os.environ
    return cached(kind, [version("rlprm"), *inputs], partial(_in_own_process, build) if launched else build)


def _in_own_process(build: Callable[[Path], None], folder: Path) -> None:
    """One rank builds while the others wait, so the work must not see the job's process group or DeepSpeed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_leave_job) as process:
        process.submit(build, folder).result()


def _leave_job() -> None:
    rank = int(os.environ["LOCAL_RANK"])
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        devices[rank % len(devices)] if "CUDA_VISIBLE_DEVICES" in os.environ else str(rank)
    )
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()
