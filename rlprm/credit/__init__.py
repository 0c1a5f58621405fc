"""Credit rules: pure functions from a group's scores to advantages, with no model and no I/O."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import BeforeValidator, Discriminator, Tag, TypeAdapter

from rlprm.credit.base import AdditiveRule, ScoredRollout
from rlprm.credit.blame import Blame
from rlprm.credit.calls import PerCall, ToolPo
from rlprm.credit.steps import ClipDelta, MinForm, Outcome, ProcessGrpo
from rlprm.credit.survivor import Survivor
from rlprm.credit.tree import Spo, TreeGrpo, TreeRl
from rlprm.credit.turns import Gigpo, PerToken, PerTurn
from rlprm.errors import UserError
from rlprm.plugins import load_plugin, name_of, with_options
from rlprm.settings import Settings

_ForSteps = Blame | Survivor | ProcessGrpo | MinForm | ClipDelta | Outcome
_BuiltIn = _ForSteps | TreeGrpo | TreeRl | Spo | Gigpo | ToolPo | PerCall | PerTurn | PerToken
BUILT_IN_RULES = {kind.model_fields["rule"].default: kind for kind in get_args(_BuiltIn)}


class PluginRule(Settings):
    """A user's rule. It takes a group of `ScoredRollout`s, and returns for each a list of advantages or one number."""

    use: str | Callable[..., Any]
    """A function or class: `file.py:object`, `module:object` or an entry point in `rlprm.credit_rules`."""
    options: dict[str, Any] = {}
    """Keywords for the class's constructor, or for the function."""

    @property
    def rule(self) -> str:
        return name_of(self.use)

    @cached_property
    def function(self) -> Callable[[Sequence[ScoredRollout]], Any]:
        target = load_plugin(self.use, "credit rule", BUILT_IN_RULES) if isinstance(self.use, str) else self.use
        function = with_options(target, self.options, "credit")
        try:
            inspect.signature(function).bind([])
        except (TypeError, ValueError) as error:
            reason = error.__cause__ or error
            raise UserError(f"The credit rule '{self.rule}' must take a group and its `options`: {reason}.") from None
        return function

    def __call__(self, group: Sequence[ScoredRollout]) -> list[list[float]]:
        sizes, returned = [len(member.advantages) for member in group], self.function(group)
        try:
            rows = zip((np.asarray(row, dtype=float) for row in returned), sizes, strict=True)
            found = [np.full(size, row) if row.ndim == 0 else row.reshape(size) for row, size in rows]
            return [np.asarray_chkfinite(row).tolist() for row in found]
        except (TypeError, ValueError):
            raise UserError(
                f"The credit rule '{self.rule}' returned {returned!r:.80} for rollouts whose `advantages` have the "
                f"lengths {sizes}. For each rollout, return one finite number or a list of that length."
            ) from None


def _spelt_out(value: Any) -> Any:
    """A bare function, or a name that is no built-in rule's, stands for `use`. Bare settings imply their rule."""
    if isinstance(value, Settings) or not (isinstance(value, str | dict) or callable(value)):
        return value
    fields = dict(value) if isinstance(value, dict) else {"rule": value}
    if "use" not in fields:
        name = fields.setdefault("rule", "blame" if "adaptive" in fields else "survivor")
        if str(name) not in BUILT_IN_RULES:
            fields["use"] = fields.pop("rule")
    return fields


def _origin(value: Any) -> str:
    return "own" if isinstance(value, PluginRule) or (isinstance(value, dict) and "use" in value) else "built-in"


CreditRule = Annotated[
    Annotated[_BuiltIn, Discriminator("rule"), Tag("built-in")] | Annotated[PluginRule, Tag("own")],
    Discriminator(_origin),
    BeforeValidator(_spelt_out),
]
"""Written as a name, a function, `{rule: NAME, ...}` with that rule's settings, or `{use: ..., options: ...}`."""


def credit_rule(value: Any) -> AdditiveRule | PluginRule:
    return TypeAdapter(CreditRule).validate_python(value)
