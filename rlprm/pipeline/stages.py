"""What RL starts from: the warm start, labels and PRMs.

Each is made once for its inputs, and cached. A run keeps copies of its warm start and PRMs, and goes back to those.
"""

import json
import logging
import multiprocessing
import os
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass, replace
from functools import partial
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import transformers
from tqdm.auto import tqdm

from rlprm.config.recipe import Recipe, build_tools, grader, hub_options, model_options, saved_recipe, trainer_arguments
from rlprm.config.rewards import PrmSpec
from rlprm.errors import UserError, naming, writing
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.labelling.files import FORMAT, label_line, read_labels
from rlprm.labelling.labeller import Labeller, LabelSettings
from rlprm.models.loading import load_policy, load_tokenizer
from rlprm.pipeline.loading import LoadedRecipe, frozen_policy, make_prompter
from rlprm.runs.folder import PRMS, SCORER, WARM_START, RunFolder
from rlprm.runs.storage import cached, fingerprint, lock, scratch_for
from rlprm.scorers.judge import Judge
from rlprm.scorers.saved import KNOWLEDGE_FILE, write_prm_card
from rlprm.trainers.supervised.prm import check_labels, train_prm
from rlprm.trainers.supervised.warm_start import Example, fine_tune, make_examples, worked_problems
from rlprm.types import LabelledTrace, Passage, Problem

logger = logging.getLogger(__name__)

_LAUNCHER_VARIABLES = ("ACCELERATE_", "TORCHELASTIC_", "MASTER_", "LOCAL_", "GROUP_", "ROLE_", "RANK", "WORLD_SIZE")
_LABELS = "labels.jsonl"
_SAMPLING_KEYS = ("_length", "_p", "_k", "_kwargs")
_ROW_START = b'{"format": %d, "id"' % FORMAT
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
    if (folder := _kept_prm(job, spec)) is None and job.earlier:
        logger.warning("%s holds no such PRM, so the scores may differ from any that it had.", job.earlier.path)
    folder = folder or _cached_prm(job, spec, policy)
    folder = keep_in.keep(PRMS + name, folder) if keep_in else folder
    return spec.model_copy(update={"path": folder, "knowledge": spec.knowledge and str(Path(folder, KNOWLEDGE_FILE))})


def check_prm(job: LoadedRecipe, spec: PrmSpec) -> None:
    """That `ready_prm` can work, as far as that is known before any weights load."""
    if not spec.is_ready_made and _kept_prm(job, spec):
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


def _kept_prm(job: LoadedRecipe, spec: PrmSpec) -> str | None:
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
    demonstrations = worked_problems(job.data.train, recipe.warm_start, job.grader.checker, recipe.seed)
    examples = make_examples(make_prompter(recipe, job.tools), recipe.steps, demonstrations)
    inputs = [
        recipe.model_dump(include={"seed", "lora", "warm_start"}, exclude={"warm_start": {"one_expression"}}),
        [fingerprint(recipe.model), model_options(recipe), trainer_arguments(recipe)["bf16"]],
        examples,  # which is all that `one_expression` changes
    ]
    return str(_stage("warm-start", inputs, partial(_warm_start, recipe, examples)))


def _warm_start(recipe: Recipe, examples: list[Example], folder: Path) -> None:
    assert recipe.warm_start is not None
    transformers.set_seed(recipe.seed)
    model = load_policy(recipe.model, recipe.lora, model_options(recipe))
    fine_tune(model, examples, recipe.warm_start, seed=recipe.seed, bf16=trainer_arguments(recipe)["bf16"])
    model.save_pretrained(folder)
    load_tokenizer(recipe.model, **hub_options(recipe)).save_pretrained(folder)


def _cached_prm(job: LoadedRecipe, spec: PrmSpec, policy: str) -> str:
    recipe, settings, knowledge = job.recipe, spec.training, spec.passages()
    problems, source = spec.problems_to_label(recipe.data, job.data.train), None
    if isinstance(spec.labels, LabelSettings):
        if spec.warm_start_seed is not None and recipe.warm_start:
            policy = _cached_warm_start(job, recipe.model_copy(update={"seed": spec.warm_start_seed}))
        source = Labelling(recipe, policy, problems[: spec.labels.problems], spec.labels, knowledge).cached()
        traces = read_labels(source / _LABELS)
    elif spec.labels:
        traces = read_labels(spec.labels, need_labels=not spec.has_teacher, encoding=None)
    else:
        traces = corrupted_traces(problems, settings.traces, settings.seed)
    data = [*map(label_line, _checked(traces, spec)), *map(astuple, knowledge)]
    inputs: list[Any] = [settings.model_dump(), fingerprint(settings.backbone), data]
    if spec.agent:
        inputs += [spec.agent.model_dump(), *(teacher.fingerprint() for teacher in [spec.agent.teacher] if teacher)]
    return str(_stage("prm", inputs, partial(_train_prm, traces, knowledge, spec), source))


def _checked(traces: list[LabelledTrace], spec: PrmSpec) -> list[LabelledTrace]:
    if not spec.has_teacher:
        check_labels(traces, spec.training)
    return traces


def _train_prm(traces: list[LabelledTrace], knowledge: list[Passage], spec: PrmSpec, folder: Path) -> None:
    (spec.agent.train if spec.agent else train_prm)(traces, knowledge, spec.training).save(folder)
    write_prm_card(folder, spec.training.backbone, traces)


def _stage(kind: str, inputs: list[Any], build: Callable[[Path], None], source: Path | None = None) -> Path:
    build = partial(_in_own_process, build) if "LOCAL_RANK" in os.environ else build
    return cached(kind, [_UNCHANGED_SINCE.get(kind, version("rlprm")), *inputs], build, source=source)


def _in_own_process(build: Callable[[Path], None], folder: Path) -> None:
    """One rank builds while the others wait, so the work must not see the job's process group or DeepSpeed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_leave_job) as process:
        process.submit(build, folder).result()


def _leave_job() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    rank = int(os.environ["LOCAL_RANK"])
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", str(rank)).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = devices[rank % len(devices)]
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    sys.stdout = sys.stderr
    transformers.logging.disable_progress_bar()


def _die_with_parent() -> None:
    """The parent holds the cache's lock, and without it this process would race the next run."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


@dataclass(frozen=True)
class Labelling:
    """Of a policy's rollouts into a file, in a way that survives interruption."""

    recipe: Recipe
    policy: str
    problems: Sequence[Problem]
    settings: LabelSettings
    knowledge: list[Passage]

    def cached(self) -> Path:
        key = [*self._inputs(), repr(self.problems)]
        return _stage("labels", key, partial(self._write_by_way_of, scratch_for("labels", key) / _LABELS))

    def write(self, file: Path) -> None:
        """Appends a batch at a time. If the file has the start of the same work, it goes on from there."""
        recipe, settings, jobs = self.recipe, self.settings, self._stamps()
        batch_rows, remedy = settings.batch_problems * settings.samples, "Mend that, and run the command again."
        with lock(file.with_name(f".{file.name}.lock"), file, remedy), writing(file, remedy):
            if (done := _keep_whole_batches(file, jobs, batch_rows)) >= len(jobs):
                return
            samples = settings.method != "corruptions"
            sampler = frozen_policy(recipe, self.policy, build_tools(recipe.tools)) if samples else None
            judge = Judge(settings.judge, self.knowledge) if settings.judge else None
            labeller = Labeller(settings, sampler, grader(recipe), judge)
            with tqdm(desc="Labelling", initial=done, total=len(jobs), unit="trace") as progress:
                for batch in labeller.batches(self.problems, skip=done // batch_rows):
                    stamped = (replace(item, about={**item.about, "job": jobs[int(item.id) - 1]}) for item in batch)
                    with file.open("a", encoding="utf-8") as labels:
                        labels.writelines(map(label_line, stamped))
                    progress.update(len(batch))

    def _write_by_way_of(self, scratch: Path, folder: Path) -> None:
        self.write(scratch)
        scratch.rename(folder / _LABELS)
        shutil.rmtree(scratch.parent)

    def _inputs(self) -> list[object]:
        """All that labels depend on, but for the problems."""
        recipe, settings = self.recipe, self.settings
        if settings.method == "corruptions":
            return [settings.described()]
        sampling = {key: value for key, value in recipe.trainer.items() if key.endswith(_SAMPLING_KEYS)}
        prompting = recipe.model_dump(mode="json", include={"system_prompt", "steps", "tools"})
        grading = [spec.options for spec in recipe.rewards if spec.is_outcome]
        judging = [fingerprint(settings.judge.model), repr(self.knowledge)] if settings.judge else []
        splitter, _, _ = str(recipe.steps.split).rpartition(":")
        splitting = [Path(splitter).read_bytes().hex()] if splitter.endswith(".py") else []
        return [settings.described(), fingerprint(self.policy), sampling, prompting, grading, *judging, *splitting]

    def _stamps(self) -> list[str]:
        """For each row, a digest of its problem and all before, so that a file can be extended and never goes stale."""
        shuffled = [repr(self.problems)] if self.settings.method == "corruptions" else []
        digest, stamps = sha256(json.dumps([*self._inputs(), *shuffled], sort_keys=True).encode()), []
        for problem in self.problems:
            digest.update(ascii(problem).encode())
            stamps += [digest.hexdigest()[:12]] * self.settings.samples
        return stamps


def _keep_whole_batches(file: Path, jobs: Sequence[str], batch_rows: int) -> int:
    """How many rows are done. An unfinished batch is cut off, and a file of anything else is left alone."""
    if not file.exists():
        return 0
    *whole, torn = file.read_bytes().split(b"\n")
    endings = (f'"job": "{job}"}}'.encode() for job in jobs)
    is_ours = all(line.rstrip().endswith(ending) for line, ending in zip(whole, endings, strict=False))
    if not is_ours or not _ROW_START.startswith(torn[: len(_ROW_START)]):
        raise UserError(f"{file} holds something other than the start of these labels. Choose another file.")
    rows = len(jobs)
    kept = len(whole) if len(whole) >= rows else len(whole) // batch_rows * batch_rows
    with file.open("r+b") as labels:
        labels.truncate(sum(len(line) + 1 for line in whole[:kept]))
    if kept:
        logger.info("%s has %d of the %d traces already.", file, min(kept, rows), rows)
    return kept
