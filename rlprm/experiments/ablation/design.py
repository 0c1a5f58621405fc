"""The `ablation` section of a recipe, and the recipe of each run that it asks for."""

import json
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from hashlib import sha256
from itertools import product
from math import ceil
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from rlprm.config.recipe import Recipe, grader, validate_recipe
from rlprm.config.resolve import Fields, read_recipe
from rlprm.errors import UserError, naming, suggest
from rlprm.pipeline.train.rl import Job, prepare
from rlprm.settings import Settings, validate

Overrides = dict[str, Any]
"""By dotted key, as on the command line."""

_SHARED = (
    "model",
    "seed",
    "lora",
    "data",
    "system_prompt",
    "steps",
    "tools",
    "environment",
    "quantize",
    "warm_start",
    "budget",
)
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


def _dotted(fields: Mapping[str, Any], prefix: str = "") -> Overrides:
    """From {"a": {"b": 1}} to {"a.b": 1}, so that mappings merge as they do under `extends`."""
    flat: Overrides = {}
    for key, value in fields.items():
        flat |= _dotted(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


def _distinct(values: list[Any]) -> list[Any]:
    if any(values.count(value) > 1 for value in values):
        raise ValueError("a value stands twice")
    return values


Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1), AfterValidator(_distinct)]
Grid = Annotated[
    dict[str, Annotated[list[Any], Field(min_length=1), AfterValidator(_distinct)]],
    BeforeValidator(lambda value: _dotted(value) if isinstance(value, dict) else value),
]


def _points(grid: Mapping[str, list[Any]]) -> list[Overrides]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


class Arm(Settings):
    """Its other keys override the recipe's."""

    model_config = ConfigDict(extra="allow")
    seeds: Seeds | None = None
    tuned_as: str | None = None
    """Another arm, whose best trial it takes in place of trials of its own."""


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
        if (lenders := [arm.tuned_as for arm in self.arms.values() if arm.tuned_as]) and (self.grid or not self.tuning):
            raise ValueError("`tuned_as` needs `tuning`, and no `grid`")
        if any(name in self.arms and self.arms[name].tuned_as for name in lenders):
            raise ValueError("`tuned_as` must name an arm that has trials of its own")
        for name in filter(None, [self.baseline, *(self.primary or ()), *lenders]):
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
        for (name, arm), point in product((self.arms or {"": Arm()}).items(), _points(self.grid)):
            label = " ".join([name, *(f"{key}={value}" for key, value in point.items())]).strip()
            arms[label] = (arm.seeds or self.seeds, _dotted(arm.model_extra or {}) | point)
        return arms


class _Section(Settings):
    ablation: AblationSettings


class Run(NamedTuple):
    arm: str
    seed: int
    trial: int | None = None
    """In tuning, the place of its point in the grid."""

    @property
    def name(self) -> str:
        """Safe as a folder's name, and different for each run."""
        arm = re.sub(r"[^a-z0-9_]+", "-", self.arm)[:60].strip("-")
        arm += "" if arm == self.arm else f"-{sha256(self.arm.encode()).hexdigest()[:6]}"
        return f"{arm}-seed{self.seed}" if self.trial is None else f"{arm}-trial{self.trial}"


class Design:
    """An ablation's recipe, as read with the command line's `flags`."""

    ignored: tuple[str, ...] = ("wandb",)
    """Sections that change no result."""

    def __init__(self, source: str, flags: Mapping[str, Any]) -> None:
        self.source, self.flags = source, dict(flags)
        self.base, self.paths = read_recipe(source, deepcopy(flags))
        file = self.paths.recipes[0]
        if self.base.get("ablation") is None:
            raise UserError(f"{file} has no `ablation`. Add one with `arms`, as in the bundled fin_ablation.")
        self.settings = validate(_Section, {"ablation": self.base["ablation"]}, file).ablation
        self.name, self.arms = file.stem, self.settings.expanded()
        self.baseline = self.settings.baseline or next(iter(self.arms))
        self.tuning_points = _points(self.settings.tuning.grid) if self.settings.tuning else []

    def trials(self, arm: str) -> list[Run]:
        tuning, arm = self.settings.tuning, self.settings.arms.get(arm, Arm()).tuned_as or arm
        return [Run(arm, tuning.seed, place) for place in range(len(self.tuning_points))] if tuning else []

    def own_trials(self, arm: str) -> list[Run]:
        return [trial for trial in self.trials(arm) if trial.arm == arm]

    def schedule(self) -> Iterator[Run]:
        """The primary arms first, and seed by seed, so that a study that is cut short has whole pairs."""
        first = {self.baseline, *(self.settings.primary or self.arms)}
        for arms in ([arm for arm in self.arms if arm in first], [arm for arm in self.arms if arm not in first]):
            yield from (trial for arm in arms for trial in self.trials(arm))
            for seed in dict.fromkeys(seed for arm in arms for seed in self.arms[arm][0]):
                yield from (Run(arm, seed) for arm in arms if seed in self.arms[arm][0])

    def fields(self, arm: str, more: Mapping[str, Any] = {}) -> Fields:
        """Read anew, since an arm may name another preset."""
        with naming(f"The arm '{arm}'"):
            fields, _ = read_recipe(self.source, deepcopy(self.flags | self.arms[arm][1] | dict(more)))
        return {key: value for key, value in fields.items() if key not in _NOT_OF_A_RUN}

    def digest(self, arm: str) -> str:
        """Of all that the arm's results depend on, with paths as they are written, so that it holds on any machine."""
        fields = {key: value for key, value in self.fields(arm).items() if key not in self.ignored}
        tuning = self.settings.tuning and self.settings.tuning.model_dump()
        lender = self.settings.arms.get(arm, Arm()).tuned_as
        return sha256(
            json.dumps(
                [fields, tuning, *map(self.digest, [lender] if lender else [])], sort_keys=True, default=str
            ).encode()
        ).hexdigest()[:10]

    def recipe(self, run: Run, tuned: Overrides) -> Recipe:
        """Only the baseline's runs evaluate the warm start, since all the arms of a seed share it."""
        recipe = validate_recipe(self.fields(run.arm, tuned), f"The arm '{run.arm}'").located(self.paths)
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
        check = recipe.prm_check and recipe.prm_check.model_copy(update={"stop": False})  # a poor PRM is a finding
        return recipe.model_copy(update=changes | {"prm_check": check})

    def check(self) -> dict[str, Job]:
        """Checks each arm as far as is possible before any weights load."""
        jobs, first = {}, None
        for arm, point in product(self.arms, self.tuning_points or [{}]):
            fields = self.fields(arm, point)
            with naming(f"The arm '{arm}'"):
                jobs[arm] = prepare(fields, self.paths, like=first)
                first = first or jobs[arm]
                _check_is_fair(jobs[arm].recipe, first.recipe)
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
