"""What RL starts from: the warm start, labels and PRMs. Each is made once for its inputs, and cached."""

import multiprocessing
import os
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers

from rlprm.config.recipe import Recipe
from rlprm.config.rewards import PrmSpec
from rlprm.config.tools import build_tools
from rlprm.config.trainer import model_options, trainer_arguments
from rlprm.knowledge.base import load_knowledge
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.labelling.files import label_line, read_labels
from rlprm.labelling.labeller import LabelSettings
from rlprm.models.loading import load_policy, load_tokenizer
from rlprm.pipeline.labels import labelling_inputs, write_labels
from rlprm.pipeline.policies import grader, make_prompter
from rlprm.runs.cache import cached, fingerprint, scratch_for
from rlprm.scorers.saved import write_prm_card
from rlprm.tools.base import Tool
from rlprm.trainers.supervised.prm import check_labels, train_prm
from rlprm.trainers.supervised.warm_start import Example, fine_tune, make_examples, worked_problems
from rlprm.types import LabelledTrace, Passage, Problem

_LAUNCHER_VARIABLES = ("ACCELERATE_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE")
_LABELS = "labels.jsonl"


def starting_policy(recipe: Recipe, problems: Sequence[Problem], tools: Sequence[Tool] = ()) -> str:
    """The folder of the warm start, or the recipe's own model if it has none."""
    if recipe.warm_start is None:
        return recipe.model
    demonstrations = worked_problems(problems, recipe.warm_start, grader(recipe).checker, recipe.seed)
    examples = make_examples(make_prompter(recipe, tools), recipe.steps, demonstrations)
    inputs = [
        recipe.model_dump(include={"seed", "lora", "warm_start"}),
        [fingerprint(recipe.model), model_options(recipe), trainer_arguments(recipe)["bf16"]],
        examples,
    ]
    return str(_stage("warm-start", inputs, partial(_warm_start, recipe, examples)))


def ready_prm(spec: PrmSpec, recipe: Recipe, policy: str, problems: Sequence[Problem]) -> PrmSpec:
    """The spec itself if it names a scorer. Otherwise a PRM is trained, and the spec returned names that."""
    if spec.is_ready_made:
        return spec
    settings, knowledge = spec.training, load_knowledge(spec.knowledge) if spec.knowledge else []
    labelled, source = spec.problems_to_label(recipe.data, problems), None
    if isinstance(spec.labels, LabelSettings):
        if spec.warm_start_seed is not None:
            own = recipe.model_copy(update={"seed": spec.warm_start_seed})
            policy = starting_policy(own, problems, build_tools(recipe.tools))
        source = _labels(recipe, policy, labelled, spec.labels, knowledge)
        traces = read_labels(source / _LABELS)
    elif spec.labels:
        traces = read_labels(spec.labels, need_labels=not spec.has_teacher, encoding=None)
    else:
        traces = corrupted_traces(labelled, settings.traces, settings.seed)
    if not spec.has_teacher:
        check_labels(traces, settings)
    data = [*map(label_line, traces), *map(astuple, knowledge)]
    inputs: list[Any] = [settings.model_dump(), fingerprint(settings.backbone), data]
    if spec.agent:
        inputs += [spec.agent.model_dump(), *(teacher.fingerprint() for teacher in [spec.agent.teacher] if teacher)]
    folder = _stage("prm", inputs, partial(_train_prm, traces, knowledge, spec), source)
    return spec.model_copy(update={"path": str(folder)})


def _labels(
    recipe: Recipe, policy: str, problems: Sequence[Problem], settings: LabelSettings, knowledge: list[Passage]
) -> Path:
    problems = problems[: settings.problems]
    inputs = [*labelling_inputs(recipe, policy, settings, knowledge), repr(problems)]
    label = partial(
        write_labels, recipe=recipe, policy=policy, problems=problems, settings=settings, knowledge=knowledge
    )
    return _stage("labels", inputs, partial(_label, label, scratch_for("labels", inputs) / _LABELS))


def _label(label: Callable[[Path], None], scratch: Path, folder: Path) -> None:
    label(scratch)
    scratch.rename(folder / _LABELS)
    shutil.rmtree(scratch.parent)


def _warm_start(recipe: Recipe, examples: list[Example], folder: Path) -> None:
    assert recipe.warm_start is not None
    transformers.set_seed(recipe.seed)
    model = load_policy(recipe.model, recipe.lora, model_options(recipe))
    bf16 = trainer_arguments(recipe)["bf16"]
    fine_tune(model, examples, recipe.warm_start, seed=recipe.seed, bf16=bf16)
    model.save_pretrained(folder)
    load_tokenizer(recipe.model, model_options(recipe)["trust_remote_code"]).save_pretrained(folder)


def _train_prm(traces: list[LabelledTrace], knowledge: list[Passage], spec: PrmSpec, folder: Path) -> None:
    (spec.agent.train if spec.agent else train_prm)(traces, knowledge, spec.training).save(folder)
    write_prm_card(folder, spec.training.backbone, traces)


def _stage(kind: str, inputs: list[Any], build: Callable[[Path], None], source: Path | None = None) -> Path:
    build = partial(_in_own_process, build) if "LOCAL_RANK" in os.environ else build
    return cached(kind, [version("rlprm"), *inputs], build, source=source)


def _in_own_process(build: Callable[[Path], None], folder: Path) -> None:
    """One rank builds while the others wait, so the work must not see the job's process group or DeepSpeed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_leave_job) as process:
        process.submit(build, folder).result()


def _leave_job() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    rank = int(os.environ["LOCAL_RANK"])
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        devices[rank % len(devices)] if "CUDA_VISIBLE_DEVICES" in os.environ else str(rank)
    )
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()


def _die_with_parent() -> None:
    """The parent holds the cache's lock, and without it this process would race the next run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
