"""The typed recipe."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from rlprm.files.yaml import dump_yaml
from rlprm.models.loading import LoraSettings
from rlprm.pipeline.data import DataSettings
from rlprm.pipeline.places import Places
from rlprm.pipeline.rewards import RewardSpec
from rlprm.pipeline.tools import ToolsSpec
from rlprm.pipeline.validation import validate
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

    def located(self, places: Places) -> Self:
        """With absolute paths, so that a saved recipe runs from anywhere."""
        return self.model_copy(
            update={
                "model": places.data(self.model),
                "data": self.data.located(places),
                "rewards": [spec.located(places) for spec in self.rewards],
                "tools": self.tools and self.tools.located(places),
            }
        )

    def to_yaml(self) -> str:
        """Whole, and runnable in the same ways as any recipe. Running it makes a new folder."""
        fields = self.model_dump(mode="json", exclude={"output_dir"})
        text = dump_yaml(fields | {"trainer": {"preset": None, **fields["trainer"]}})  # its preset is inlined already
        return text if '"""' in text else _SCRIPT.format(text)


def validate_recipe(fields: Mapping[str, Any], where: object) -> Recipe:
    return validate(Recipe, fields, where, other_keys=("extends",))
