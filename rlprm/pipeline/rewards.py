"""The `rewards` section of a recipe, and building what it names."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, Tag, ValidationError, model_validator

from rlprm.credit import DEFAULT_RULE, CreditRule
from rlprm.errors import UserError
from rlprm.labelling.labeller import LabelSettings
from rlprm.pipeline.data import DataSettings, Source, load_source
from rlprm.pipeline.places import Places
from rlprm.pipeline.plugins import load_plugin, locate_plugin
from rlprm.pipeline.scorers import ScorerSpec
from rlprm.rewards.base import BaseReward
from rlprm.rewards.controls import ShuffledReward
from rlprm.rewards.panel import as_reward
from rlprm.rewards.process import ProcessReward, UpkeepSettings
from rlprm.scorers.agent import Agent
from rlprm.scorers.evidence import Retriever
from rlprm.settings import Settings
from rlprm.trainers.agent import AgentSettings, check_agent_training, train_agent
from rlprm.trainers.prm import ClassifierTraining
from rlprm.types import LabelledTrace, Passage, Problem


class PrmTraining(ClassifierTraining):
    traces: int = Field(default=2000, gt=0)
    """Without `labels`: how many gold solutions are drawn, most of them to get one planted error."""


class AgentSpec(AgentSettings):
    teacher: ScorerSpec | None = None
    """A judge or a classifier. By default the agent teaches itself."""

    def located(self, places: Places) -> Self:
        return self.model_copy(update={"teacher": self.teacher and self.teacher.located(places)})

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

    def located(self, places: Places) -> Self:
        labels = places.data(self.labels) if isinstance(self.labels, str) else self.labels
        sections = {key: own.located(places) for key in ("agent", "problems") if (own := getattr(self, key))}
        return super().located(places).model_copy(update={"labels": labels, **sections})

    def problems_to_label(self, data: DataSettings, train: Sequence[Problem]) -> Sequence[Problem]:
        return load_source(self.problems, "train", data) if self.problems else train

    @property
    def has_teacher(self) -> bool:
        return bool(self.agent and self.agent.teacher)

    @property
    def is_agent(self) -> bool:
        return self.kind == Agent.kind if self.is_ready_made else self.agent is not None


class RewardSpec(Settings):
    name: str = ""
    use: str | None = None
    """A function, class or instance: `module:object`, `file.py:object` or an entry point's name."""
    options: dict[str, Any] = {}
    """Keywords for the class's constructor, or for the function."""
    prm: PrmSpec | None = None
    weight: float = 1.0
    credit: CreditRule | None = None
    """The rule that turns its scores into advantages."""

    @model_validator(mode="after")
    def _names_one_thing(self) -> Self:
        if (self.use is None) == (self.prm is None):
            raise ValueError("a reward needs a `preset`, or exactly one of `use` and `prm`")
        if self.prm and self.options:
            raise ValueError("a PRM takes no `options`; its settings are under `prm`")
        return self

    def located(self, places: Places) -> Self:
        """With absolute paths, so that a saved recipe runs from anywhere."""
        if self.prm is None:
            return self.model_copy(update={"use": locate_plugin(str(self.use), places)})
        return self.model_copy(update={"prm": self.prm.located(places), "name": self.name or "prm"})


def build_plugin(spec: RewardSpec) -> BaseReward:
    target = load_plugin(str(spec.use))
    try:
        if inspect.isclass(target):
            inspect.signature(target).bind(**spec.options)
    except TypeError as error:
        raise UserError(f"rewards.{spec.name}.options do not suit {target.__name__}: {error}.") from None
    if inspect.isclass(target):
        try:
            target = target(**spec.options)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"rewards.{spec.name}.options.{'.'.join(map(str, problem['loc']))}: {problem['msg']}."
            ) from None
    elif spec.options:
        if not callable(target):
            raise UserError(f"rewards.{spec.name}: {spec.use} is built already, so it takes no `options`. Remove them.")
        target = partial(target, **spec.options)

    reward = as_reward(target)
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
