"""The answer checker's section of a recipe."""

from pydantic import Field

from rlprm.settings import Settings


class CheckerSettings(Settings):
    relative_tolerance: float = Field(default=0.01, ge=0, lt=1)
    """The most that correct rounding may move a number, as a share of the gold. 0 demands the exact value."""
    optional_scale: bool = False
    """Ignore a scale word that only one side has, for golds like FinQA's, where 94 can mean $94 million."""
    deadline_seconds: float = Field(default=5.0, gt=0, le=3600)
    """How long one symbolic comparison may take before it counts as wrong and timed out."""
