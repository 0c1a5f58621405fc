"""diversity.json"""

from typing import Literal

from rlprm.settings import Settings

FILE = "diversity.json"


class Change(Settings):
    domain: str
    measure: str
    before: float
    after: float
    interval: tuple[float, float] | None
    """Of the change: 95%, by resampling prompts."""

    @property
    def change(self) -> float:
        return self.after - self.before


class Diversity(Settings):
    format: Literal[1] = 1
    prompts: int
    samples: int
    changes: list[Change]
    notes: list[str] = []
