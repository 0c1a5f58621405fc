"""Labelling into a file, by any number of processes at once, in a way that survives the loss of any of them.

A process locks a batch and labels it into a file of its own. Whoever finds the next batch ready appends it.
"""

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from hashlib import sha256
from importlib.metadata import version
from itertools import product
from pathlib import Path

from filelock import FileLock, Timeout
from more_itertools import sliced
from tqdm.auto import tqdm
from trl.generation import vllm_generation

from rlprm.config.recipe import Recipe, grader, trainer_arguments
from rlprm.config.tools import build_tools
from rlprm.errors import UserError, writing
from rlprm.labelling.files import FORMAT, label_line
from rlprm.labelling.labeller import SAMPLED_TOGETHER, Labeller, LabelSettings
from rlprm.pipeline.loading import frozen_policy, plugin_sources, sampling_inputs, vllm_policy
from rlprm.runs.machine import device_seconds
from rlprm.runs.storage import cached, fingerprint, is_built, scratch_for, write_text
from rlprm.runs.workers import in_own_process
from rlprm.scorers.judge import Judge
from rlprm.types import Passage, Problem

logger = logging.getLogger(__name__)

LABELS = "labels.jsonl"
_SECONDS = "seconds"
_ROW_START = b'{"format": %d, "id"' % FORMAT


@dataclass(frozen=True)
class Labelling:
    recipe: Recipe
    policy: str
    problems: Sequence[Problem]
    settings: LabelSettings
    knowledge: list[Passage]

    @property
    def uses_vllm(self) -> bool:
        """If so, `write` needs a process of its own, since an engine never gives its memory back."""
        samples = self.settings.method != "corruptions"
        return bool(samples and trainer_arguments(self.recipe).get("use_vllm") and vllm_generation.is_vllm_available())

    def cached(self) -> Path:
        """Every rank that calls it takes a share of the work."""
        key = [*self._inputs(), repr(self.problems)]
        scratch, inputs = scratch_for("labels", key), [version("rlprm"), *key]
        has_moved = partial(is_built, "labels", inputs)

        def move(folder: Path) -> float:
            shutil.copy(scratch / LABELS, folder)
            (scratch / _SECONDS).touch()
            return sum(map(float, (scratch / _SECONDS).read_text().split()))

        if not has_moved():
            in_own_process(partial(self.write, scratch / LABELS, scratch / _SECONDS, has_moved), self.uses_vllm)
        folder = cached("labels", inputs, move)
        with FileLock(_lock_of(scratch / LABELS)):  # once no other process is reading it
            for name in (LABELS, _SECONDS):
                (scratch / name).unlink(missing_ok=True)
        return folder

    def write(self, file: Path, seconds: Path | None = None, has_moved: Callable[[], bool] = lambda: False) -> None:
        """If the file has the start of the same work, it goes on from there. `seconds` gets what each batch cost."""
        jobs, size = self._stamps(), self.settings.batch_problems * self.settings.samples
        parts = [file.with_name(f".{file.name}.{batch[-1]}") for batch in sliced(jobs, size)]
        labeller = cache(self._labeller)

        def rows_done() -> int:
            with FileLock(_lock_of(file)):
                return len(jobs) if has_moved() else _append_ready(file, jobs, size, parts)

        with writing(file, "Mend that, and run the command again."):
            if done := rows_done():
                logger.info("%s has %d of the %d traces already.", file, min(done, len(jobs)), len(jobs))
            with tqdm(desc="Labelling", initial=done, total=len(jobs), unit="trace") as progress:
                # First the batches that nobody has. Then it waits for the others, and takes over from any that died.
                for timeout, (index, part) in product((0, -1), enumerate(parts)):
                    if done >= min((index + 1) * size, len(jobs)):
                        continue
                    with suppress(Timeout), FileLock(_lock_of(part), timeout=timeout):
                        if rows_done() <= index * size and not part.exists():
                            start, batch = device_seconds(), labeller().batch(self.problems, index)
                            stamped = (replace(t, about={**t.about, "job": jobs[int(t.id) - 1]}) for t in batch)
                            _note(seconds, device_seconds() - start)
                            write_text(part, "".join(map(label_line, stamped)))
                        progress.update((done := min(rows_done(), len(jobs))) - progress.n)
            for part in parts:
                _lock_of(part).unlink(missing_ok=True)

    def _labeller(self) -> Labeller:
        recipe, settings, sampler = self.recipe, self.settings, None
        if self.uses_vllm:
            sampler = vllm_policy(recipe, self.policy, build_tools(recipe.tools), self.problems)
        elif settings.method != "corruptions":
            sampler = frozen_policy(recipe, self.policy, build_tools(recipe.tools))
            # These rollouts share their prompts, so many more fit than in evaluation.
            sampler = replace(sampler, batch_size=max(sampler.batch_size, SAMPLED_TOGETHER))
        judge = Judge(settings.judge, self.knowledge) if settings.judge else None
        return Labeller(settings, sampler, grader(recipe), judge)

    def _inputs(self) -> list[object]:
        """All that labels depend on, but for the problems."""
        recipe, settings = self.recipe, self.settings
        if settings.method == "corruptions":
            return [settings.described()]
        judging = [fingerprint(settings.judge.model), repr(self.knowledge)] if settings.judge else []
        return [
            settings.described(),
            fingerprint(self.policy),
            *sampling_inputs(recipe),
            *judging,
            *plugin_sources(recipe),
        ]

    def _stamps(self) -> list[str]:
        """For each row, a digest of its problem and all before, so that a file can be extended and never goes stale."""
        shuffled = [repr(self.problems)] if self.settings.method == "corruptions" else []
        digest, stamps = sha256(json.dumps([*self._inputs(), *shuffled], sort_keys=True).encode()), []
        for problem in self.problems:
            digest.update(ascii(problem).encode())
            stamps += [digest.hexdigest()[:12]] * self.settings.samples
        return stamps


def _lock_of(file: Path) -> Path:
    return file.with_name(f".{file.name.lstrip('.')}.lock")


def _note(file: Path | None, seconds: float) -> None:
    if file:
        with file.open("a") as notes:
            print(seconds, file=notes)


def _append_ready(file: Path, jobs: Sequence[str], size: int, parts: Sequence[Path]) -> int:
    """Returns how many rows the file then has."""
    done = _keep_whole_batches(file, jobs, size)
    for index, part in enumerate(parts):
        if index * size == done and part.exists():
            with file.open("ab") as labels:
                labels.write(part.read_bytes())
            done = min(done + size, len(jobs))
        if min((index + 1) * size, len(jobs)) <= done:
            part.unlink(missing_ok=True)
    return done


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
    return kept
