"""The `rewards` section of a recipe, and building what it names."""

import inspect
from functools import partial
from typing import Any, Self

from pydantic import ValidationError, model_validator

from rlprm.credit import DEFAULT_RULE, CreditRule
from rlprm.errors import UserError
from rlprm.pipeline.places import Places
from rlprm.pipeline.plugins import load_plugin, locate_plugin
from rlprm.pipeline.prm_spec import PrmSpec
from rlprm.pipeline.scorers import ScorerSpec
from rlprm.rewards.base import BaseReward
from rlprm.rewards.controls import ShuffledReward
from rlprm.rewards.panel import as_reward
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
