"""The `rewards` section of a recipe, and building what it names."""

from typing import Any, Self

from pydantic import model_validator

from rlprm.credit import DEFAULT_RULE, CreditRule, PluginRule
from rlprm.files.bundled import BUNDLED
from rlprm.pipeline.places import Places
from rlprm.pipeline.prm_spec import PrmSpec
from rlprm.pipeline.scorers import ScorerSpec
from rlprm.plugins import load_plugin, with_options
from rlprm.rewards.base import BaseReward
from rlprm.rewards.controls import ShuffledReward
from rlprm.rewards.manager import as_reward
from rlprm.rewards.process import ProcessReward
from rlprm.settings import Settings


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

    def located(self, places: Places) -> Self:
        """With absolute paths, so that a saved recipe runs from anywhere."""
        found: dict[str, Any] = (
            {"prm": self.prm.located(places), "name": self.name or "prm"}
            if self.prm
            else {"use": places.plugin(str(self.use))}
        )
        if isinstance(self.credit, PluginRule):
            found["credit"] = PluginRule(use=places.plugin(str(self.credit.use)), options=self.credit.options)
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
