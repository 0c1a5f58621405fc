"""A policy and its problems, for the commands that do not train it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from rlprm.errors import UserError, suggest
from rlprm.pipeline.data import Datasets, load_datasets
from rlprm.pipeline.places import Places
from rlprm.pipeline.recipe import Recipe, validate_recipe
from rlprm.pipeline.resolve import finish_recipe, read_recipe
from rlprm.pipeline.tools import build_tools
from rlprm.pipeline.trainer_config import trainer_arguments
from rlprm.tools.base import Tool
from rlprm.types import Problem


@dataclass(frozen=True)
class Subject:
    recipe: Recipe
    data: Datasets
    tools: list[Tool]

    def problems(self, split: str) -> list[Problem]:
        splits = {
            "train": self.data.train,
            "validation": self.data.validation,
            "eval": [*chain(*self.data.eval.values())],
        }
        if split not in splits:
            raise UserError(f"There is no split '{split}'. {suggest(split, splits)}")
        if not splits[split]:
            raise UserError(f"There are no {split} problems. Set data.{split}.")
        return splits[split]


def read_subject(source: str, overrides: Mapping[str, Any], needs_policy: bool = True) -> Subject:
    """`source` is a recipe, whose model, warm start, prompts and data are taken; or else the training data."""
    if source.endswith((".yaml", ".yml")) or (not Path(source).exists() and Places().find_yaml(source, "recipes")):
        fields, places = read_recipe(source, overrides)
    else:
        places = Places()
        fields = finish_recipe(
            {"data": {"train": source}} | ({} if needs_policy else {"model": "-"}), overrides, places
        )
    recipe = validate_recipe(fields, source).located(places)
    trainer_arguments(recipe)
    return Subject(recipe, load_datasets(recipe.data), build_tools(recipe.tools))
