"""The `rewards` section of a recipe, and building what it names."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from more_itertools import duplicates_everseen
from pydantic import AfterValidator, Discriminator, Field, Tag, model_validator

from rlprm.config.data import DataSettings, Source, load_source
from rlprm.config.scorers import ScorerSpec
from rlprm.credit import CreditRule
from rlprm.errors import UserError
from rlprm.files.text import BUNDLED
from rlprm.labelling.labeller import LabelSettings
from rlprm.plugins import load_plugin, with_options
from rlprm.rewards.base import BaseReward
from rlprm.rewards.controls import ShuffledReward
from rlprm.rewards.manager import RewardManager, as_reward
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rewards.process import ProcessReward, UpkeepSettings
from rlprm.scorers.agent import Agent
from rlprm.scorers.evidence import Retriever
from rlprm.settings import Settings
from rlprm.trainers.supervised.prm import AgentSettings, ClassifierTraining, check_agent_training, train_agent
from rlprm.types import LabelledTrace, Passage, Problem


class PrmTraining(ClassifierTraining):
    traces: int = Field(default=2000, gt=0)
    """Without `labels`: how many gold solutions are drawn, most of them to get one planted error."""


class AgentSpec(AgentSettings):
    teacher: ScorerSpec | None = None
    """A judge or a classifier. By default the agent teaches itself."""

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
        others = self.server, self.judge, self.public, self.agent, self.training.is_forest
        if self.upkeep and self.upkeep.mode == "refresh" and any(others):
            raise ValueError("only a neural classifier can be refreshed; set upkeep.mode to recalibrate")
        return self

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


class PrmCheckSettings(Settings):
    problems: int = Field(default=32, gt=0)
    """At most this many are taken, from the start of data.validation."""
    samples: int = Field(default=8, gt=1)
    stop: bool = True
    """Whether a PRM that fails stops the run. In an ablation it never does."""


class RewardSpec(Settings):
    name: Annotated[str, AfterValidator(lambda name: name or "prm")] = ""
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

    def load(self) -> Any:
        """What `use` names."""
        return load_plugin(str(self.use), "reward", (path.stem for path in (BUNDLED / "rewards").glob("*.yaml")))

    @property
    def is_outcome(self) -> bool:
        target = self.use and self.load()
        return issubclass(target if isinstance(target, type) else type(target), OutcomeReward)

    def build(self) -> BaseReward:
        if self.prm:
            kind: Any = ShuffledReward if self.prm.shuffled else ProcessReward
            reward = kind(None, upkeep=self.prm.upkeep)
        else:
            reward = as_reward(with_options(self.load(), self.options, f"rewards.{self.name}"))
        reward.name, reward.credit = self.name, self.credit or reward.credit
        return reward


def build_rewards(specs: Sequence[RewardSpec]) -> RewardManager:
    """No PRM is opened yet. The rewards can be checked at once, and can score after `open_prms`."""
    if repeated := next(duplicates_everseen(spec.name for spec in specs), None):
        raise UserError(f"two rewards are called '{repeated}'. Give each its own `name`.")
    return RewardManager([spec.build() for spec in specs], [spec.weight for spec in specs])


def open_prms(rewards: RewardManager, prms: Mapping[str, ScorerSpec]) -> None:
    """`prms` are ready-made, and go by the names of their rewards."""
    for each in rewards:
        if each.name in prms:
            each.reward.scorer = prms[each.name].open()
