"""The `ablation` section of a recipe."""

import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from itertools import product
from math import ceil
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from rlprm.config.paths import RecipePaths
from rlprm.config.recipe import Recipe, validate_recipe
from rlprm.config.resolve import Fields, read_recipe
from rlprm.errors import UserError, suggest
from rlprm.pipeline.policies import grader
from rlprm.pipeline.train.job import Job, prepare
from rlprm.settings import Settings
from rlprm.validation import validate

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


_SHARED = ("model", "seed", "lora", "data", "system_prompt", "steps", "tools", "warm_start", "budget")
_SHARED_BY_TRAINERS = (
    "data_seed",
    "shuffle_dataset",
    "bf16",
    "fp16",
    "chat_template_kwargs",
    "model_init_kwargs",
    "max_completion_length",
)
_NOT_OF_A_RUN = ("ablation", "audit", "output_dir")


class _Section(Settings):
    ablation: AblationSettings


@dataclass(frozen=True)
class Run:
    arm: str
    seed: int
    trial: int | None = None
    """In tuning, the place of its point in the grid."""

    @property
    def name(self) -> str:
        """Fit for a folder, and for no other run's."""
        arm = re.sub(r"[^a-z0-9_]+", "-", self.arm)[:60].strip("-")
        arm += "" if arm == self.arm else f"-{sha256(self.arm.encode()).hexdigest()[:6]}"
        return f"{arm}-seed{self.seed}" if self.trial is None else f"{arm}-trial{self.trial}"


@dataclass(frozen=True)
class Design:
    source: str
    flags: Overrides
    settings: AblationSettings
    places: RecipePaths
    base: Fields = field(repr=False)
    immaterial: ClassVar[tuple[str, ...]] = ("wandb",)
    """Sections that change no result."""

    @classmethod
    def read(cls, source: str, flags: Mapping[str, Any]) -> Self:
        fields, places = read_recipe(source, deepcopy(flags))
        if fields.get("ablation") is None:
            raise UserError(
                f"{places.recipes[0]} has no `ablation`. Add one with `arms`, as in the bundled fin_ablation."
            )
        settings = validate(_Section, {"ablation": fields["ablation"]}, places.recipes[0]).ablation
        return cls(source, dict(flags), settings, places, fields)

    @property
    def name(self) -> str:
        return self.places.recipes[0].stem

    @cached_property
    def arms(self) -> dict[str, tuple[list[int], Overrides]]:
        return self.settings.expanded()

    @property
    def baseline(self) -> str:
        return self.settings.baseline or next(iter(self.arms))

    @property
    def tuning_points(self) -> list[Overrides]:
        return points(self.settings.tuning.grid) if self.settings.tuning else []

    def trials(self, arm: str) -> list[Run]:
        tuning = self.settings.tuning
        return [Run(arm, tuning.seed, place) for place in range(len(self.tuning_points))] if tuning else []

    def schedule(self) -> Iterator[Run]:
        """The primary arms first, and seed by seed, so that a study that is cut short has whole pairs."""
        first = [
            arm for arm in self.arms if not self.settings.primary or arm in (self.baseline, *self.settings.primary)
        ]
        for arms in (first, [arm for arm in self.arms if arm not in first]):
            yield from (trial for arm in arms for trial in self.trials(arm))
            for seed in dict.fromkeys(seed for arm in arms for seed in self.arms[arm][0]):
                yield from (Run(arm, seed) for arm in arms if seed in self.arms[arm][0])

    def fields(self, arm: str, more: Mapping[str, Any] = {}) -> Fields:
        """Read anew, since an arm may name another preset."""
        own = self.arms[arm][1]
        try:
            fields, _ = read_recipe(self.source, deepcopy(self.flags | own | dict(more)))
        except UserError as error:
            raise UserError(f"The arm '{arm}': {error}") from None
        return {key: value for key, value in fields.items() if key not in _NOT_OF_A_RUN}

    def digest(self, arm: str) -> str:
        """Of all that the arm's results depend on, with paths as they are written, so that it holds on any machine."""
        fields = {key: value for key, value in self.fields(arm).items() if key not in self.immaterial}
        tuning = self.settings.tuning and self.settings.tuning.model_dump()
        return sha256(json.dumps([fields, tuning], sort_keys=True, default=str).encode()).hexdigest()[:10]

    def recipe(self, run: Run, tuned: Overrides) -> Recipe:
        """The warm start is measured once for each seed, by the baseline."""
        recipe = validate_recipe(self.fields(run.arm, tuned), f"The arm '{run.arm}'").located(self.places)
        assert recipe.budget is not None
        measures_start = run.arm == self.baseline and run.trial is None
        data, budget = recipe.data.model_copy(update={"eval_before": measures_start}), recipe.budget
        if run.trial is not None and self.settings.tuning:
            unit, amount = budget.limit
            budget = budget.model_copy(update={unit: ceil(amount * self.settings.tuning.share), "validations": 1})
            data = data.model_copy(update={"eval": None})
        tags = [*recipe.wandb.tags, "run" if run.trial is None else "tuning"]
        wandb = recipe.wandb.model_copy(update={"group": recipe.wandb.group or self.name, "tags": tags})
        trainer = recipe.trainer | {"run_name": run.name, "logging_strategy": "steps", "logging_steps": 1}
        trainer["eval_on_start"] = measures_start and data.validation is not None
        changes = {"seed": run.seed, "data": data, "budget": budget, "wandb": wandb, "trainer": trainer}
        return recipe.model_copy(update=changes)

    def check(self) -> dict[str, Job]:
        """All that can be known before any weights load, for each arm."""
        jobs: dict[str, Job] = {}
        first: Job | None = None
        for arm in self.arms:
            for point in self.tuning_points or [{}]:
                fields = self.fields(arm, point)
                try:
                    jobs[arm] = prepare(fields, self.places, like=first)
                    first = first or jobs[arm]
                    _check_is_fair(jobs[arm].recipe, first.recipe)
                except UserError as error:
                    raise UserError(f"The arm '{arm}': {error}") from None
        recipe = jobs[self.baseline].recipe
        if recipe.budget is None or recipe.data.eval is None:
            raise UserError("An ablation needs data.eval, and a `budget` in tokens, updates or seconds. Add both.")
        if recipe.data.validation is None and (self.settings.tuning or self.settings.target):
            raise UserError("ablation.tuning and ablation.target go by data.validation. Add it.")
        return jobs


def _check_is_fair(recipe: Recipe, first: Recipe) -> None:
    if recipe.search or recipe.rlag:
        raise UserError("an ablation compares runs of GRPO or PPO. Remove `search` and `rlag`.")
    differing = [key for key in _SHARED if getattr(recipe, key) != getattr(first, key)]
    differing += [f"trainer.{key}" for key in _SHARED_BY_TRAINERS if recipe.trainer.get(key) != first.trainer.get(key)]
    if grader(recipe).checker != grader(first).checker:
        raise UserError("its answers would be graded by other settings. Give every arm's outcome the same `options`.")
    if differing:
        raise UserError(
            f"it has its own `{differing[0]}`, and arms must share their warm start, problems and budget. "
            "Set it at the top of the recipe, and not in an arm or a grid."
        )
