"""Labelling a recipe's problems into a file, in a way that survives interruption."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from rlprm.config.recipe import Recipe
from rlprm.config.tools import build_tools
from rlprm.errors import UserError
from rlprm.labelling.files import FORMAT, label_line, read_labels
from rlprm.labelling.labeller import Labeller, LabelSettings
from rlprm.pipeline.policies import frozen_policy, grader, is_outcome
from rlprm.runs.cache import fingerprint
from rlprm.scorers.judge import Judge
from rlprm.types import Passage, Problem

logger = logging.getLogger(__name__)

_ROW_START = b'{"format": %d, "id"' % FORMAT


def labelling_inputs(
    recipe: Recipe, policy: str, settings: LabelSettings, knowledge: Sequence[Passage]
) -> list[object]:
    """All that labels depend on, but for the problems."""
    if settings.method == "corruptions":
        return [settings.described()]
    sampling = {key: value for key, value in recipe.trainer.items() if key.endswith(("_length", "_p", "_k", "_kwargs"))}
    prompting = recipe.model_dump(mode="json", include={"system_prompt", "steps", "tools"})
    grading = [spec.options for spec in recipe.rewards if is_outcome(spec)]
    judging = [fingerprint(settings.judge.model), repr(knowledge)] if settings.judge else []
    splitter, _, _ = str(recipe.steps.split).rpartition(":")
    splitting = [Path(splitter).read_bytes().hex()] if splitter.endswith(".py") else []
    return [settings.described(), fingerprint(policy), sampling, prompting, grading, *judging, *splitting]


def write_labels(
    file: Path,
    recipe: Recipe,
    policy: str,
    problems: Sequence[Problem],
    settings: LabelSettings,
    knowledge: Sequence[Passage],
) -> None:
    """Appends a batch at a time. If the file has the start of the same work, it goes on from there."""
    problems = problems[: settings.problems]
    inputs = labelling_inputs(recipe, policy, settings, knowledge)
    inputs += [repr(problems)] * (settings.method == "corruptions")  # which shuffles them all
    jobs = [job for job in _digests(inputs, problems) for _ in range(settings.samples)]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock"), timeout=0):
            rows, batch_rows = len(jobs), settings.batch_problems * settings.samples
            if (done := _keep_whole_batches(file, jobs, batch_rows)) >= rows:
                return
            sampler = (
                None if settings.method == "corruptions" else frozen_policy(recipe, policy, build_tools(recipe.tools))
            )
            judge = Judge(settings.judge, knowledge) if settings.judge else None
            labeller = Labeller(settings, sampler, grader(recipe), judge)
            with tqdm(desc="Labelling", initial=done, total=rows, unit="trace") as progress:
                for batch in labeller.batches(problems, skip=done // batch_rows):
                    stamped = (replace(item, about={**item.about, "job": jobs[int(item.id) - 1]}) for item in batch)
                    with file.open("a", encoding="utf-8") as labels:
                        labels.writelines(map(label_line, stamped))
                    progress.update(len(batch))
    except Timeout:
        raise UserError(f"Another process is writing {file}. Wait for it, or choose another file.") from None
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Mend that, and run the command again.") from None


def describe_labels(file: Path) -> str:
    traces = read_labels(file)
    labels = Counter(label for item in traces for label in item.labels)
    dropped = Counter(item.about["dropped"] for item in traces if "dropped" in item.about)
    summary = f"{file}: {len(traces)} traces, with {labels[True]} right steps and {labels[False]} wrong ones"
    return "\n".join([summary, *(f"  {count} have no labels: {reason}" for reason, count in dropped.most_common())])


def _digests(inputs: list[object], problems: Sequence[Problem]) -> Iterator[str]:
    """One for each problem, of it and all before it, so that a file can be extended and never goes stale."""
    digest = sha256(json.dumps(inputs, sort_keys=True).encode())
    for problem in problems:
        digest.update(ascii(problem).encode())
        yield digest.hexdigest()[:12]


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
