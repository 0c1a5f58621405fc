"""A policy and its problems, for the commands that do not train it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from rlprm.config.data import Datasets, load_datasets
from rlprm.config.paths import RecipePaths, is_recipe
from rlprm.config.recipe import Recipe, validate_recipe
from rlprm.config.resolve import finish_recipe, read_recipe
from rlprm.config.tools import build_tools
from rlprm.config.trainer import trainer_arguments
from rlprm.errors import UserError, suggest
from rlprm.files.text import printable
from rlprm.pipeline.policies import make_prompter
from rlprm.runs.folder import ANSWERS, METRICS
from rlprm.tasks.inspection import prompt_text
from rlprm.tools.base import Tool
from rlprm.types import Problem

NO_DATA = "-"
"""As `data.train`, for a policy that is only measured."""


@dataclass(frozen=True)
class LoadedRecipe:
    recipe: Recipe
    data: Datasets
    tools: list[Tool]

    @classmethod
    def of(cls, fields: Mapping[str, Any], paths: RecipePaths, where: object) -> "LoadedRecipe":
        recipe = validate_recipe(fields, where).located(paths)
        trainer_arguments(recipe)
        has_training = [source.source for source in recipe.data.train] != [NO_DATA]
        return cls(recipe, load_datasets(recipe.data, has_training), build_tools(recipe.tools))

    def sets(self, split: str) -> dict[str, list[Problem]]:
        """By name. Only evaluation can have several."""
        splits = {"train": {"train": self.data.train}, "validation": {"validation": self.data.validation}}
        splits["eval"] = self.data.eval
        if split not in splits:
            raise UserError(f"There is no split '{split}'. {suggest(split, splits)}")
        if not any(splits[split].values()):
            raise UserError(f"There are no {split} problems. Set data.{split}.")
        return splits[split]

    def problems(self, split: str) -> list[Problem]:
        return [*chain(*self.sets(split).values())]


def read_subject(source: str, overrides: Mapping[str, Any], needs_policy: bool = True) -> LoadedRecipe:
    """`source` is a recipe, whose model, warm start, prompts and data are taken; or else the training data."""
    if is_recipe(source):
        return LoadedRecipe.of(*read_recipe(source, overrides), source)
    fields = {"data": {"train": source}} | ({} if needs_policy else {"model": "-"})
    return LoadedRecipe.of(finish_recipe(fields, overrides, RecipePaths()), RecipePaths(), source)


def read_policy(source: str, overrides: Mapping[str, Any]) -> tuple[LoadedRecipe, Path]:
    """`source` is a recipe, a run's folder or one with weights inside it, or a model. Also returns what names it."""
    path = Path(source).expanduser()
    if is_recipe(source):
        fields, paths = read_recipe(source, overrides)
        return LoadedRecipe.of({**fields, "rlag": None}, paths, source), paths.recipes[0]
    run = next((folder for folder in (path, path.resolve().parent) if _is_run(folder)), None)
    if run is None or not path.is_dir():
        if path.is_file():
            raise UserError(f"{source} is neither a model nor a recipe. Give questions with --data.")
        fields = finish_recipe({"model": source, "data": {"train": NO_DATA}}, overrides, RecipePaths())
        return LoadedRecipe.of(fields, RecipePaths(), source), Path("search")
    if (run / ANSWERS).exists():
        return read_policy(str(run / "recipe.yaml"), overrides)
    if not (weights := path / "final" if run == path else path).is_dir():
        raise UserError(f"{run} has no final/ yet. Name one of its checkpoints.")
    trained = {"model": str(weights.resolve()), "warm_start": None}
    if overrides.get("data.eval"):  # its training is over, and cannot be kept apart from a new set
        trained["data.split_by"] = None
    return read_policy(str(run / "recipe.yaml"), trained | dict(overrides))[0], Path("search")


def _is_run(folder: Path) -> bool:
    return (folder / "recipe.yaml").is_file() and any((folder / log).is_file() for log in (METRICS, ANSWERS))


def as_comments(lines: Iterable[str]) -> str:
    """In both YAML and Python, whatever the lines hold."""
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)


def prompt_lines(recipe: Recipe, tools: Sequence[Tool], problem: Problem) -> list[str]:
    """One whole prompt, as the policy will see it."""
    try:
        prompter = make_prompter(recipe, tools)
    except UserError:  # a dry run needs no network
        system = None if "prompt" in problem.columns else recipe.system_prompt
        text, form = "\n\n".join(filter(None, [system, prompt_text(problem)])), "without the model's chat template"
    else:
        ids = prompter.encode_problem(problem)
        text, form = prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False), f"in {len(ids):,} tokens"
    # Users' text starts on the third line, since Python reads "coding:" in the first two as the file's encoding.
    return ["", f"One prompt, {form}:", *(f"| {line}" for line in text.split("\n")), ""]
