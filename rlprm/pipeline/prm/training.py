"""What `rlprm prm label` and `rlprm prm train` do."""

import os
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from rlprm.config.resolve import RecipePaths, is_recipe, nest
from rlprm.config.rewards import AgentSpec
from rlprm.errors import UserError, writing
from rlprm.knowledge.base import load_knowledge
from rlprm.labelling.files import read_labels
from rlprm.labelling.labeller import LabelSettings
from rlprm.pipeline.labelling import Labelling
from rlprm.pipeline.loading import check_room_to_think, load_recipe
from rlprm.pipeline.stages import starting_policy
from rlprm.runs.ranks import join_ranks, on_main, watching_other_ranks
from rlprm.runs.storage import publish, staging
from rlprm.runs.workers import in_own_process
from rlprm.scorers.saved import write_prm_card
from rlprm.settings import validate
from rlprm.trainers.supervised.judge import JudgeTraining, train_judge
from rlprm.trainers.supervised.prm import ClassifierTraining, train_prm


def label(source: str, out: Path, split: str, knowledge: str | None, overrides: Mapping[str, Any]) -> str | None:
    """Under a launcher, every rank labels, and the first reports.

    `source` is a recipe, whose model, warm start, prompts and data are taken; or else the questions.
    """
    own = {key: value for key, value in overrides.items() if key.partition(".")[0] in LabelSettings.model_fields}
    settings = validate(LabelSettings, nest(own), "rlprm prm label")
    others = {key: value for key, value in overrides.items() if key not in own}
    needs_policy = settings.method != "corruptions"
    bare = {"data": {"train": source}} | ({} if needs_policy else {"model": "-"})
    job = load_recipe(source if is_recipe(source) else bare, others)
    if knowledge and not settings.judge:
        raise UserError(f"The method {settings.method} reads no knowledge base. Give --knowledge to `prm train`.")
    passages, problems = load_knowledge(knowledge) if knowledge else [], job.problems(split)
    settings.check(problems)
    if needs_policy and not out.exists():
        check_room_to_think(job.recipe)
    policy = starting_policy(job) if needs_policy else ""
    labelling = Labelling(job.recipe, policy, problems[: settings.problems], settings, passages)
    if labelling.uses_vllm:
        in_own_process(partial(labelling.write, out), always=True)
    else:
        labelling.write(out)
    if int(os.environ.get("RANK", 0)):
        return None
    traces = read_labels(out)
    labels = Counter(label for item in traces for label in item.labels)
    dropped = Counter(item.about["dropped"] for item in traces if "dropped" in item.about)
    summary = f"{out}: {len(traces)} traces, with {labels[True]} right steps and {labels[False]} wrong ones"
    return "\n".join([summary, *(f"  {count} have no labels: {reason}" for reason, count in dropped.most_common())])


def train(
    files: Sequence[Path],
    out: Path,
    kind: Literal["classifier", "judge", "agent"],
    knowledge: str | None,
    neutral: bool | None,
    encoding: str,
    overrides: Mapping[str, Any],
) -> str | None:
    """Under a launcher, every rank trains, and the first saves and reports."""
    fields = nest(overrides)
    agent = None
    if kind == "agent":
        agent = RecipePaths().locate(validate(AgentSpec, fields.pop("agent", {}), "rlprm prm train: agent"))
    section: type[JudgeTraining | ClassifierTraining] = JudgeTraining if kind == "judge" else ClassifierTraining
    settings = validate(section, fields, "rlprm prm train")
    if agent and isinstance(settings, ClassifierTraining):
        agent.check(settings, bool(knowledge))
    need_labels = not (agent and agent.teacher)
    traces = [item for file in files for item in read_labels(file, neutral, need_labels, encoding)]
    passages = load_knowledge(knowledge) if knowledge else []
    is_main, out = join_ranks().is_main_process, out.expanduser().resolve()
    on_main(lambda: _claim(out))
    with watching_other_ranks():
        if isinstance(settings, JudgeTraining):
            train_judge(traces, passages, settings, staging(out))
        else:
            prm = (agent.train if agent else train_prm)(traces, passages, settings)
            if is_main:
                prm.save(staging(out))
    if not is_main:
        return None
    write_prm_card(staging(out), settings.backbone, traces)
    publish(out)
    return f"Saved in {out}. Next: rlprm prm eval HELD_OUT_LABELS --prm {out}"


def _claim(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is in use. Choose another --out.")
    shutil.rmtree(staging(out), ignore_errors=True)
    with writing(out, "Choose another --out."):
        staging(out).mkdir(parents=True)
