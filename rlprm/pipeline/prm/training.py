"""What `rlprm prm label` and `rlprm prm train` do."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rlprm.config.paths import RecipePaths
from rlprm.config.resolve import nest
from rlprm.config.rewards import AgentSpec
from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.labelling.files import read_labels
from rlprm.labelling.labeller import LabelSettings
from rlprm.pipeline.labels import describe_labels, write_labels
from rlprm.pipeline.loading import read_subject
from rlprm.pipeline.stages import starting_policy
from rlprm.runs.atomic import publish, staging
from rlprm.runs.ranks import join_ranks, on_main
from rlprm.runs.watchdog import watching_other_ranks
from rlprm.scorers.saved import write_prm_card
from rlprm.trainers.supervised.judge import JudgeTraining, train_judge
from rlprm.trainers.supervised.prm import ClassifierTraining, train_prm
from rlprm.validation import validate


def label(source: str, out: Path, split: str, knowledge: str | None, overrides: Mapping[str, Any]) -> str:
    own = {key: value for key, value in overrides.items() if key.partition(".")[0] in LabelSettings.model_fields}
    settings = validate(LabelSettings, nest(own), "rlprm prm label")
    others = {key: value for key, value in overrides.items() if key not in own}
    needs_policy = settings.method != "corruptions"
    subject = read_subject(source, others, needs_policy)
    if knowledge and not settings.judge:
        raise UserError(f"The method {settings.method} reads no knowledge base. Give --knowledge to `prm train`.")
    passages, problems = load_knowledge(knowledge) if knowledge else [], subject.problems(split)
    settings.check(problems)
    policy = starting_policy(subject.recipe, subject.data.train, subject.tools) if needs_policy else ""
    write_labels(out, subject.recipe, policy, problems, settings, passages)
    return describe_labels(out)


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
        agent = validate(AgentSpec, fields.pop("agent", {}), "rlprm prm train: agent").located(RecipePaths())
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
    try:
        staging(out).mkdir(parents=True)
    except OSError as error:
        raise UserError(f"Cannot write to {out}: {error.strerror}. Choose another --out.") from None
