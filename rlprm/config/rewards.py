"""The `rewards` section of a recipe."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, model_validator

from rlprm.config.data import DataSettings, Source, load_source
from rlprm.config.paths import RecipePaths
from rlprm.config.scorers import ScorerSpec
from rlprm.credit import DEFAULT_RULE, CreditRule, PluginRule
from rlprm.errors import UserError
from rlprm.files.bundled import BUNDLED
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.labelling.files import read_labels
from rlprm.labelling.labeller import LabelSettings
from rlprm.plugins import load_plugin, with_options
from rlprm.rewards.base import BaseReward
from rlprm.rewards.controls import ShuffledReward
from rlprm.rewards.manager import as_reward
from rlprm.rewards.process import ProcessReward, UpkeepSettings
from rlprm.scorers.agent import Agent
from rlprm.scorers.evidence import Retriever
from rlprm.settings import Settings
from rlprm.trainers.supervised.prm import (
    AgentSettings,
    ClassifierTraining,
    check_agent_training,
    check_labels,
    train_agent,
)
from rlprm.types import LabelledTrace, Passage, Problem


class PrmTraining(ClassifierTraining):
    traces: int = Field(default=2000, gt=0)
    """Without `labels`: how many gold solutions are drawn, most of them to get one planted error."""


class AgentSpec(AgentSettings):
    teacher: ScorerSpec | None = None
    """A judge or a classifier. By default the agent teaches itself."""

    def located(self, paths: RecipePaths) -> Self:
        return self.model_copy(update={"teacher": self.teacher and self.teacher.located(paths)})

    def check(self, training: ClassifierTraining, has_knowledge: bool) -> None:
        check_agent_training(training, has_knowledge)
        if self.teacher:
            self.teacher.check()
            if self.teacher.kind not in ("judge", "encoder", "causal"):
                raise UserError("agent.teacher must be a judge or a classifier, whose documents can be taken away.")

    def train(
        self, traces: Sequence[LabelledTrace], knowledge: Sequence[Passage], training: ClassifierTraining
    ) -> Agent:
        teacher: Any = self.teacher and self.teacher.open()
        if self.teacher and not self.teacher.knowledge:
            teacher.retriever = Retriever(knowledge, teacher.settings.evidence)
        return train_agent(traces, knowledge, training, self, teacher)


LabelsOrFile = Annotated[
    Annotated[LabelSettings, Tag("settings")] | Annotated[str, Tag("file")],
    Discriminator(lambda value: "file" if isinstance(value, str) else "settings"),
]


class PrmSpec(ScorerSpec):
    """If it names no scorer, a PRM is trained, and cached."""

    labels: LabelsOrFile | None = None
    """A file, or how to label the starting policy's rollouts. By default, errors are planted in gold solutions."""
    problems: Source | None = None
    """What is labelled, in place of data.train."""
    warm_start_seed: int | None = Field(default=None, ge=0, lt=2**32)
    """Label the rollouts of this seed's warm start, so that runs with different seeds share a PRM."""
    training: PrmTraining = PrmTraining()
    agent: AgentSpec | None = None
    """With this, what is trained is a process reward agent."""
    upkeep: UpkeepSettings | None = None
    shuffled: bool = False
    """A placebo: each group's scores are dealt out among its steps at random."""

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if (self.labels or self.problems) and self.is_ready_made:
            raise ValueError("`labels` and `problems` are for training a PRM, and this names a scorer already")
        if self.upkeep and self.upkeep.mode == "refresh" and (self.server or self.judge or self.public or self.agent):
            raise ValueError("only a classifier can be refreshed; set upkeep.mode to recalibrate")
        return self

    def located(self, paths: RecipePaths) -> Self:
        labels = {"labels": paths.data(self.labels)} if isinstance(self.labels, str) else {}
        sections = {key: own.located(paths) for key in ("agent", "problems") if (own := getattr(self, key))}
        return super().located(paths).model_copy(update=labels | sections)

    def problems_to_label(self, data: DataSettings, train: Sequence[Problem]) -> Sequence[Problem]:
        return load_source(self.problems, "train", data) if self.problems else train

    @property
    def follows_warm_start(self) -> bool:
        """Whether it learns from the rollouts of each run's own warm start, so that no two seeds share it."""
        samples = isinstance(self.labels, LabelSettings) and self.labels.method != "corruptions"
        return samples and self.warm_start_seed is None

    @property
    def has_teacher(self) -> bool:
        return bool(self.agent and self.agent.teacher)

    @property
    def is_agent(self) -> bool:
        return self.kind == Agent.kind if self.is_ready_made else self.agent is not None


def check_prm(prm: PrmSpec, problems: Sequence[Problem]) -> None:
    prm.check()
    if prm.is_ready_made:
        return
    if prm.agent:
        prm.agent.check(prm.training, bool(prm.knowledge))
    if isinstance(prm.labels, str):
        traces = read_labels(prm.labels, need_labels=not prm.has_teacher, encoding=None)
        if not prm.has_teacher:
            check_labels(traces, prm.training)
        return
    if not problems:
        raise UserError("There are no problems to train a PRM on. Set data.train, or name a PRM by its `path`.")
    if prm.labels:
        prm.labels.check(problems)
        return
    try:
        corrupted_traces(problems, 1, prm.training.seed)
    except UserError as error:
        raise UserError(f"no PRM can be trained on data.train. {error} Or set `prm.labels` or `prm.path`.") from None


class RewardSpec(Settings):
    name: str = ""
    use: str | None = None
    """A function, class or instance: `module:object`, `file.py:object` or an entry point's name."""
    options: dict[str, Any] = {}
    """Keywords for the class's constructor, or for the function."""
    prm: PrmSpec | None = None
    weight: float = 1.0
    credit: CreditRule | None = None
    """The rule that turns its scores into advantages: a name, `{rule: NAME, ...}` or `{use: "file.py:rule"}`."""

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if (self.use is None) == (self.prm is None):
            raise ValueError("a reward needs a `preset`, or exactly one of `use` and `prm`")
        if self.prm and self.options:
            raise ValueError("a PRM takes no `options`; its settings are under `prm`")
        return self

    def located(self, paths: RecipePaths) -> Self:
        """With absolute paths, so that a saved recipe runs from anywhere."""
        found: dict[str, Any] = (
            {"prm": self.prm.located(paths), "name": self.name or "prm"}
            if self.prm
            else {"use": paths.plugin(str(self.use))}
        )
        if isinstance(self.credit, PluginRule):
            found["credit"] = PluginRule(use=paths.plugin(str(self.credit.use)), options=self.credit.options)
        return self.model_copy(update=found)

    def load(self) -> Any:
        """What `use` names."""
        return load_plugin(str(self.use), "reward", (path.stem for path in (BUNDLED / "rewards").glob("*.yaml")))


def build_plugin(spec: RewardSpec) -> BaseReward:
    reward = as_reward(with_options(spec.load(), spec.options, f"rewards.{spec.name}"))
    reward.name = spec.name
    if spec.credit is not None:
        reward.credit = spec.credit
    return reward


def build_prm_reward(spec: RewardSpec, ready: ScorerSpec | None) -> ProcessReward:
    """Without a scorer that is ready, it can be checked but cannot score."""
    scorer: Any = ready and ready.open()
    kind = ShuffledReward if spec.prm and spec.prm.shuffled else ProcessReward
    reward = kind(scorer, spec.credit or DEFAULT_RULE, spec.prm.upkeep if spec.prm else None)
    reward.name = spec.name
    return reward
