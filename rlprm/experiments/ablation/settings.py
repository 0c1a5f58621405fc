"""The `ablation` section of a recipe."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from rlprm.errors import suggest
from rlprm.settings import Settings

Overrides = dict[str, Any]
"""By dotted key, as on the command line."""


def dotted(fields: Mapping[str, Any]) -> Overrides:
    """From {"a": {"b": 1}} to {"a.b": 1}, so that mappings merge as they do under `extends`."""

    def leaves(prefix: str, node: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in node.items():
            yield from (
                leaves(f"{prefix}{key}.", value) if isinstance(value, dict) and value else [(f"{prefix}{key}", value)]
            )

    return dict(leaves("", fields))


def _distinct(values: list[Any]) -> list[Any]:
    if any(values.count(value) > 1 for value in values):
        raise ValueError("a value stands twice")
    return values


Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1), AfterValidator(_distinct)]
Grid = Annotated[
    dict[str, Annotated[list[Any], Field(min_length=1), AfterValidator(_distinct)]],
    BeforeValidator(lambda value: dotted(value) if isinstance(value, dict) else value),
]


def points(grid: Mapping[str, list[Any]]) -> list[Overrides]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


class Arm(Settings):
    """Its other keys override the recipe's."""

    model_config = ConfigDict(extra="allow")
    seeds: Seeds | None = None

    @property
    def overrides(self) -> Overrides:
        return dotted(self.model_extra or {})


class Tuning(Settings):
    """Each arm tries each point of the grid once, and keeps the one with the best validation accuracy."""

    grid: Grid = Field(min_length=1)
    seed: int = Field(default=100, ge=0, lt=2**32)
    share: float = Field(default=0.5, gt=0, le=1)
    """Of a run's budget, for each trial."""


class AblationSettings(Settings):
    arms: dict[Annotated[str, Field(min_length=1)], Annotated[Arm, BeforeValidator(lambda arm: arm or {})]] = {}
    grid: Grid = {}
    """Every arm is run at every point of it."""
    seeds: Seeds = [0, 1, 2]
    baseline: str | None = None
    """The arm that the others are compared with. By default the first."""
    primary: tuple[str, str] | None = None
    """The one comparison that the study is about. It needs no correction, and its arms run first."""
    tuning: Tuning | None = None
    target: float | None = Field(default=None, gt=0, le=1)
    """A validation accuracy, to count the cost of reaching it. By default the baseline's at its end."""
    slices: list[str] = []
    """Columns of the evaluation problems, to report accuracy for each of their values."""

    @model_validator(mode="after")
    def _names_its_arms(self) -> Self:
        arms = self.expanded()
        if len(arms) < 2:
            raise ValueError("there is nothing to compare; give two or more `arms`, or a `grid`")
        for name in filter(None, [self.baseline, *(self.primary or ())]):
            if name not in arms:
                raise ValueError(f"there is no arm '{name}'. {suggest(name, arms)}")
        if self.primary and len(set(self.primary)) < 2:
            raise ValueError("`primary` takes two different arms")
        if self.tuning and any(self.tuning.seed in seeds for seeds, _ in arms.values()):
            raise ValueError("tuning.seed is also a seed of the study; choose another")
        for key in self.tuning.grid if self.tuning else ():
            if any(key in overrides for _, overrides in arms.values()):
                raise ValueError(f"tuning would overrule the arms that set {key}; remove it from one or the other")
        return self

    def expanded(self) -> dict[str, tuple[list[int], Overrides]]:
        """Each arm's seeds and overrides, at each point of the grid."""
        arms = {}
        for (name, arm), point in product((self.arms or {"": Arm()}).items(), points(self.grid)):
            label = " ".join([name, *(f"{key}={value}" for key, value in point.items())]).strip()
            arms[label] = (arm.seeds or self.seeds, arm.overrides | point)
        return arms
