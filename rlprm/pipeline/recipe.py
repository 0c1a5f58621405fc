"""The typed recipe."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field, ValidationError

from rlprm.errors import UserError, suggest
from rlprm.files.yaml import dump_yaml
from rlprm.models.loading import LoraSettings
from rlprm.pipeline.data import DataSettings
from rlprm.pipeline.rewards import RewardSpec
from rlprm.pipeline.tools import ToolsSpec
from rlprm.rollout.prompts import SYSTEM_PROMPT
from rlprm.rollout.steps import StepSettings
from rlprm.rollout.trees import TreeSettings
from rlprm.runs.tracking import WandbSettings
from rlprm.settings import Settings
from rlprm.trainers.sft import WarmStartSettings

_SCRIPT = 'launch: 0; import rlprm; rlprm.launch(__file__); r"""\n{}# """\n'


class Recipe(Settings):
    format: Literal[1] = 1
    model: str = Field(min_length=1)
    """A hub name, a model's folder, or a LoRA adapter's."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    output_dir: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """By default a new folder under runs/."""
    lora: LoraSettings | None = LoraSettings()
    """null trains all weights."""
    data: DataSettings
    system_prompt: str | None = SYSTEM_PROMPT
    steps: StepSettings = StepSettings()
    tools: ToolsSpec | None = None
    tree: TreeSettings | None = None
    warm_start: WarmStartSettings | None = None
    rewards: list[RewardSpec] = Field(min_length=1)
    trainer: dict[str, Any]
    """`algorithm` (grpo or ppo), and the arguments of its config."""
    resample_flat: int = Field(default=0, ge=0, le=100)
    early_stopping_patience: int | None = Field(default=None, gt=0)
    """Stop after this many validations in a row that bring no new best."""
    share_prefixes: bool = True
    wandb: WandbSettings = WandbSettings()

    def to_yaml(self) -> str:
        """Whole, and runnable in the same ways as any recipe. Running it makes a new folder."""
        fields = self.model_dump(mode="json", exclude={"output_dir"})
        text = dump_yaml(fields | {"trainer": {"preset": None, **fields["trainer"]}})  # its preset is inlined already
        return text if '"""' in text else _SCRIPT.format(text)


def validate_recipe(fields: Mapping[str, Any], where: object) -> Recipe:
    try:
        return Recipe.model_validate(fields)
    except ValidationError as error:
        raise UserError("\n".join(f"{where}: {_explain(problem)}" for problem in error.errors())) from None


def _explain(problem: Any) -> str:
    location = [str(part) for part in problem["loc"]]
    key = ".".join(location)
    if problem["type"] == "extra_forbidden":
        known = set(_keys_under(Recipe, location[:-1])) | ({"extends"} if len(location) == 1 else set())
        return f"unknown key '{key}'. {suggest(location[-1], known)}"
    if problem["type"] == "missing":
        return f"'{key}' is missing. Add it to the recipe, or pass `--{key} VALUE`."
    given = "" if isinstance(problem["input"], dict | list) else f" (it is {problem['input']!r})"
    return f"{key}: {problem['msg'].removeprefix('Value error, ').rstrip('.')}{given}."


def _keys_under(annotation: Any, location: list[str]) -> Iterator[str]:
    """The keys that a section takes. Parts of a location that name no field are list indices or unions' tags."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        for inner in get_args(annotation):
            yield from _keys_under(inner, location)
    elif not location:
        yield from annotation.model_fields
    elif field := annotation.model_fields.get(location[0]):
        yield from _keys_under(field.annotation, location[1:])
    else:
        yield from _keys_under(annotation, location[1:])
