"""Labelling a recipe's problems into a file, in a way that survives interruption."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from rlprm.errors import UserError
from rlprm.labelling.files import label_line, read_labels
from rlprm.labelling.labeller import Labeller, LabelSettings
from rlprm.pipeline.policies import frozen_policy, grader
from rlprm.pipeline.recipe import Recipe
from rlprm.pipeline.tools import build_tools
from rlprm.scorers.judge import Judge
from rlprm.types import Passage, Problem

logger = logging.getLogger(__name__)


def labelling_inputs(
    recipe: Recipe, policy: str, problems: Sequence[Problem], settings: LabelSettings, knowledge: Sequence[Passage]
) -> list[object]:
    """All that labels depend on, but for the problems after the first, so that a file can be extended."""
    sampling = {key: value for key, value in recipe.trainer.items() if key.endswith(("_length", "_p", "_k", "_kwargs"))}
    prompting = recipe.model_dump(mode="json", include={"system_prompt", "steps", "tools"})
    sampled = [] if settings.method == "corruptions" else [policy, sampling, prompting]
    return [settings.described(), repr(problems[0]), repr(knowledge) if settings.judge else None, *sampled]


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
    inputs = labelling_inputs(recipe, policy, problems, settings, knowledge)
    inputs += [len(problems)] if settings.method == "corruptions" else []  # which shuffles them
    job = sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(file.with_name(f".{file.name}.lock"), timeout=0):
            rows, batch_rows = len(problems) * settings.samples, settings.batch_problems * settings.samples
            if (done := _keep_whole_batches(file, job, batch_rows, rows)) >= rows:
                return
            sampler = (
                None if settings.method == "corruptions" else frozen_policy(recipe, policy, build_tools(recipe.tools))
            )
            judge = Judge(settings.judge, knowledge) if settings.judge else None
            labeller = Labeller(settings, sampler, grader(recipe), judge)
            with tqdm(desc="Labelling", initial=done, total=rows, unit="trace") as progress:
                for batch in labeller.batches(problems, skip=done // batch_rows):
                    with file.open("a", encoding="utf-8") as labels:
                        labels.writelines(label_line(replace(item, about={**item.about, "job": job})) for item in batch)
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


def _keep_whole_batches(file: Path, job: str, batch_rows: int, rows: int) -> int:
    """How many rows are done. An unfinished batch is cut off, and anything that is not this job's is left alone."""
    if not file.exists():
        return 0
    lines = file.read_bytes().splitlines(keepends=True)
    whole = list(takewhile(lambda line: line.rstrip().endswith(f'"job": "{job}"}}'.encode()) and b"\n" in line, lines))
    torn = lines[len(whole) :]
    if torn and (len(torn) > 1 or b"\n" in torn[0] or not b'{"format": 1, "id"'.startswith(torn[0][:18])):
        raise UserError(f"{file} holds something other than the start of these labels. Choose another file.")
    kept = len(whole) if len(whole) >= rows else len(whole) // batch_rows * batch_rows
    with file.open("r+b") as labels:
        labels.truncate(sum(map(len, whole[:kept])))
    if kept:
        logger.info("%s has %d of the %d traces already.", file, min(kept, rows), rows)
    return kept
