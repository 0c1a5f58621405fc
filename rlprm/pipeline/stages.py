"""What RL starts from: the warm start, labels and PRMs.

Each is made once for its inputs, and cached. A run keeps copies of its warm start and PRMs, and goes back to those.
"""

import logging
from dataclasses import astuple
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers

from rlprm.config.recipe import Recipe, hub_options, model_options, saved_recipe, trainer_arguments
from rlprm.config.rewards import PrmSpec
from rlprm.errors import UserError, naming
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.labelling.files import label_line, read_labels
from rlprm.labelling.labeller import LabelSettings
from rlprm.models.loading import load_policy, load_tokenizer
from rlprm.pipeline.labelling import LABELS, Labelling
from rlprm.pipeline.loading import LoadedRecipe, make_prompter
from rlprm.pipeline.solutions import sampled_examples
from rlprm.runs.folder import PRMS, SCORER, WARM_START, RunFolder
from rlprm.runs.storage import fingerprint
from rlprm.runs.workers import Train, cached_together
from rlprm.scorers.saved import KNOWLEDGE_FILE, write_prm_card
from rlprm.trainers.supervised.prm import check_labels, train_prm
from rlprm.trainers.supervised.warm_start import Example, fine_tune, make_examples, worked_problems
from rlprm.types import LabelledTrace, Passage

logger = logging.getLogger(__name__)

_UNCHANGED_SINCE = {"warm-start": "0.1.0"}
"""Stages that are still made as that release made them. Its unfinished labels and searches need its cached ones."""


def starting_policy(job: LoadedRecipe, keep_in: RunFolder | None = None) -> str:
    """The folder of the warm start, or the recipe's own model if it has none."""
    if job.recipe.warm_start is None:
        return job.recipe.model
    folder = _kept_warm_start(job) or _cached_warm_start(job, job.recipe)
    return keep_in.keep(WARM_START, folder) if keep_in else folder


def ready_prm(
    job: LoadedRecipe, spec: PrmSpec, policy: str, keep_in: RunFolder | None = None, name: str = SCORER
) -> PrmSpec:
    """The spec itself if it names a scorer. Otherwise one that names the trained PRM, with its own knowledge base."""
    if spec.is_ready_made:
        return spec
    if (folder := kept_prm(job, spec)) is None and job.earlier:
        logger.warning("%s holds no such PRM, so the scores may differ from any that it had.", job.earlier.path)
    folder = folder or _cached_prm(job, spec, policy)
    folder = keep_in.keep(PRMS + name, folder) if keep_in else folder
    return spec.model_copy(update={"path": folder, "knowledge": spec.knowledge and str(Path(folder, KNOWLEDGE_FILE))})


def check_prm(job: LoadedRecipe, spec: PrmSpec) -> None:
    """That `ready_prm` can work, as far as that is known before any weights load."""
    if not spec.is_ready_made and kept_prm(job, spec):
        return
    spec.check()
    if spec.is_ready_made:
        return
    spec.training.check_knowledge(bool(spec.knowledge))
    if spec.agent:
        spec.agent.check(spec.training, bool(spec.knowledge))
    if isinstance(spec.labels, str):
        _checked(read_labels(spec.labels, need_labels=not spec.has_teacher, encoding=None), spec)
    elif not (problems := spec.problems_to_label(job.recipe.data, job.data.train)):
        raise UserError("There are no problems to train a PRM on. Set data.train, or name a PRM by its `path`.")
    elif spec.labels:
        spec.labels.check(problems)
    else:
        with naming("no PRM can be trained on data.train", "Or set `prm.labels` or `prm.path`."):
            corrupted_traces(problems, 1, spec.training.seed)


def _kept_warm_start(job: LoadedRecipe) -> str | None:
    """The earlier run's, unless flags ask for another."""
    if not job.earlier:
        return None
    keys = {"model", "lora", "warm_start"}
    is_alike = saved_recipe(job.earlier.recipe).model_dump(include=keys) == job.recipe.model_dump(include=keys)
    return job.earlier.stages().get(WARM_START) if is_alike else None


def kept_prm(job: LoadedRecipe, spec: PrmSpec) -> str | None:
    """The earlier run's that was trained with these settings."""
    if not job.earlier:
        return None
    saved, of_use = saved_recipe(job.earlier.recipe), {"placement", "upkeep", "shuffled"}
    for name, own in ({SCORER: saved.scorer} if saved.search else saved.prms).items():
        if own and own.model_dump(exclude=of_use) == spec.model_dump(exclude=of_use):
            return job.earlier.stages().get(PRMS + name)
    return None


def _cached_warm_start(job: LoadedRecipe, recipe: Recipe) -> str:
    assert recipe.warm_start is not None
    if recipe.warm_start.sampled:
        examples = sampled_examples(recipe, job.data.train)
    else:
        demonstrations = worked_problems(job.data.train, recipe.warm_start, job.grader.checker, recipe.seed)
        examples = make_examples(make_prompter(recipe, job.tools), recipe.steps, demonstrations)
    inputs = [
        recipe.model_dump(include={"seed", "lora", "warm_start"}, exclude={"warm_start": {"one_expression"}}),
        [fingerprint(recipe.model), model_options(recipe), trainer_arguments(recipe)["bf16"]],
        examples,  # which is all that `one_expression` changes
    ]
    return str(_stage("warm-start", inputs, partial(_warm_start, recipe, examples), recipe.warm_start.batch_size))


def _warm_start(recipe: Recipe, examples: list[Example], batch_size: int, folder: Path | None) -> None:
    assert recipe.warm_start is not None
    settings = recipe.warm_start.model_copy(update={"batch_size": batch_size})
    transformers.set_seed(recipe.seed)
    model = load_policy(recipe.model, recipe.lora, model_options(recipe))
    fine_tune(model, examples, settings, seed=recipe.seed, bf16=trainer_arguments(recipe)["bf16"])
    if folder:
        model.save_pretrained(folder)
        load_tokenizer(recipe.model, **hub_options(recipe)).save_pretrained(folder)


def _cached_prm(job: LoadedRecipe, spec: PrmSpec, policy: str) -> str:
    recipe, settings, knowledge = job.recipe, spec.training, spec.passages()
    problems, source = spec.problems_to_label(recipe.data, job.data.train), None
    if isinstance(spec.labels, LabelSettings):
        if spec.warm_start_seed is not None and recipe.warm_start:
            policy = _cached_warm_start(job, recipe.model_copy(update={"seed": spec.warm_start_seed}))
        source = Labelling(recipe, policy, problems[: spec.labels.problems], spec.labels, knowledge).cached()
        traces = read_labels(source / LABELS)
    elif spec.labels:
        traces = read_labels(spec.labels, need_labels=not spec.has_teacher, encoding=None)
    else:
        traces = corrupted_traces(problems, settings.traces, settings.seed)
    data = [*map(label_line, _checked(traces, spec)), *map(astuple, knowledge)]
    inputs: list[Any] = [settings.model_dump(), fingerprint(settings.backbone), data]
    if spec.agent:
        inputs += [spec.agent.model_dump(), *(teacher.fingerprint() for teacher in [spec.agent.teacher] if teacher)]
    batch_size = 1 if settings.is_forest else settings.batch_size
    return str(_stage("prm", inputs, partial(_train_prm, traces, knowledge, spec), batch_size, source))


def _checked(traces: list[LabelledTrace], spec: PrmSpec) -> list[LabelledTrace]:
    if not spec.has_teacher:
        check_labels(traces, spec.training)
    return traces


def _train_prm(
    traces: list[LabelledTrace], knowledge: list[Passage], spec: PrmSpec, batch_size: int, folder: Path | None
) -> None:
    settings = spec.training.model_copy(update={"batch_size": batch_size})
    prm = (spec.agent.train if spec.agent else train_prm)(traces, knowledge, settings)
    if folder:
        prm.save(folder)
        write_prm_card(folder, settings.backbone, traces)


def _stage(kind: str, inputs: list[Any], train: Train, batch_size: int, source: Path | None = None) -> Path:
    return cached_together(kind, [_UNCHANGED_SINCE.get(kind, version("rlprm")), *inputs], train, batch_size, source)
