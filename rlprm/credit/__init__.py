"""From scores to advantages: pure functions, with no model and no I/O."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter

from rlprm.credit.calls import PerCall, ToolPo
from rlprm.credit.clip_delta import ClipDelta
from rlprm.credit.min_form import MinForm
from rlprm.credit.outcome import Outcome
from rlprm.credit.process_grpo import ProcessGrpo
from rlprm.credit.survivor import Survivor
from rlprm.credit.tree import Spo, TreeGrpo, TreeRl

StepRule = Survivor | ProcessGrpo | MinForm | ClipDelta | Outcome
TreeRule = TreeGrpo | TreeRl | Spo
CallRule = ToolPo | PerCall

CreditRule = Annotated[
    StepRule | TreeRule | CallRule,
    Field(discriminator="rule"),
    BeforeValidator(lambda value: {"rule": value} if isinstance(value, str) else value),
]
"""Written as a name, or as a mapping with `rule` and that rule's settings."""

DEFAULT_RULE = "survivor"


def credit_rule(value: Any) -> CreditRule:
    return TypeAdapter(CreditRule).validate_python(value)
