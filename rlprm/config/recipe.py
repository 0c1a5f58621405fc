"""The typed recipe."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from rlprm.client import EndpointSettings
from rlprm.config.data import DataSettings
from rlprm.config.paths import RecipePaths
from rlprm.config.resolve import read_recipe
from rlprm.config.rewards import PrmSpec, RewardSpec
from rlprm.config.tools import ToolsSpec
from rlprm.errors import UserError
from rlprm.files.yaml import dump_yaml
from rlprm.models.loading import LoraSettings
from rlprm.rollout.prompts import SYSTEM_PROMPT
from rlprm.rollout.steps import StepSettings
from rlprm.rollout.trees import TreeSettings
from rlprm.runs.folder import RunFolder
from rlprm.runs.tracking import WandbSettings
from rlprm.search.base import Method, SearchSettings
from rlprm.settings import Settings
from rlprm.trainers.callbacks.budget import Budget
from rlprm.trainers.supervised.rlag import RlagSettings
from rlprm.trainers.supervised.warm_start import WarmStartSettings
from rlprm.validation import validate

_AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple | None) else [value])


class SearchSpec(SearchSettings):
    methods: Annotated[Annotated[list[Method], Field(min_length=1)] | None, _AsList] = None
    """By default all that the scorer allows."""
    curve: Annotated[list[Annotated[int, Field(gt=0, le=1024)]], _AsList] = []
    """Further values of `n` at which the methods run, for the curve of accuracy against compute."""
    split: Literal["train", "validation", "eval"] = "eval"
    scorer: PrmSpec | None = None
    """By default the PRM among the recipe's rewards."""
    temperature: float | None = Field(default=None, gt=0)
    """By default the trainer's, as are the other settings for sampling."""
    endpoint: EndpointSettings | None = None
    """It serves `model`, of which only the tokenizer is then loaded here."""

    def located(self, paths: RecipePaths) -> Self:
        return self.model_copy(update={"scorer": self.scorer and self.scorer.located(paths)})


_SCRIPT = 'launch: 0; import rlprm; rlprm.launch(__file__); r"""\n{}# """\n'
_EXPERIMENTS = ("ablation", "audit")


class RlagSpec(RlagSettings):
    knowledge: str
    """The knowledge base that the policy is to learn."""

    def located(self, paths: RecipePaths) -> Self:
        return self.model_copy(update={"knowledge": paths.data(self.knowledge)})


class Recipe(Settings):
    format: Literal[1] = 1
    model: str = Field(min_length=1)
    """A hub name, a model's folder, or a LoRA adapter's."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """For the warm start's examples, LoRA's start, the order of problems, and sampling."""
    output_dir: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """A new or empty folder; by default runs/NAME-TIME."""
    lora: LoraSettings | None = LoraSettings()
    """null trains all weights. An adapter keeps its own."""
    data: DataSettings
    system_prompt: str | None = SYSTEM_PROMPT
    """null for none."""
    steps: StepSettings = StepSettings()
    """How completions are cut into steps."""
    tools: ToolsSpec | None = None
    """That the policy may call."""
    tree: TreeSettings | None = None
    """Sample each group as trees."""
    warm_start: WarmStartSettings | None = None
    """Supervised training on gold steps, before RL."""
    rewards: list[RewardSpec] = Field(min_length=1)
    trainer: dict[str, Any]
    """`algorithm` (grpo or ppo), and the arguments of its config."""
    budget: Budget | None = None
    """In place of trainer.max_steps, num_train_epochs and eval_steps."""
    resample_flat: int = Field(default=0, ge=0, le=100)
    """How many times a group that no reward tells apart is replaced by one for another problem."""
    rest_problems: bool = True
    """In GRPO, a problem whose group is all right or all wrong, with no other signal, sits out some passes."""
    stop_when_stalled: bool = True
    """End the run early once nearly all groups are all wrong, all right or cut off, with no other signal."""
    early_stopping_patience: int | None = Field(default=None, gt=0)
    """Stop after this many validations in a row that bring no new best."""
    share_prefixes: bool = True
    """Compute each group's prompt, and each trunk, once."""
    wandb: WandbSettings = WandbSettings()
    search: SearchSpec | None = None
    """With this, the policy is steered and not trained."""
    rlag: RlagSpec | None = None
    """With this, it is trained by RLAG and not by `trainer.algorithm`."""

    def located(self, paths: RecipePaths) -> Self:
        """With absolute paths, so that a saved recipe runs from anywhere. `RecipePaths.model` has the one exception."""
        steps = self.steps.located(paths.plugin)
        _ = steps.splitter  # so that one that cannot be loaded is refused now
        critic = self.trainer.get("critic_model")
        return self.model_copy(
            update={
                "model": paths.data(self.model),
                "trainer": self.trainer | ({"critic_model": paths.model(critic)} if isinstance(critic, str) else {}),
                "data": self.data.located(paths),
                "steps": steps,
                "rewards": [spec.located(paths) for spec in self.rewards],
                **{key: own.located(paths) for key in ("tools", "search", "rlag") if (own := getattr(self, key))},
            }
        )

    def check_resumes(self, folder: RunFolder, may_change: dict[str, set[str]], *switches: str) -> None:
        """That this is the folder's recipe, but for the named keys of the named sections, and top-level `switches`."""
        saved = validate_recipe(read_recipe(str(folder.recipe), {})[0], folder.recipe)
        left_out: Any = dict.fromkeys(["output_dir", *switches], True) | may_change
        old, new = (recipe.model_dump(exclude=left_out) for recipe in (saved, self))
        if changed := [key for key in old if old[key] != new[key]]:
            nested = (f"{section}.{key}" for section, keys in may_change.items() for key in sorted(keys))
            allowed = " and ".join([*nested, *switches])
            raise UserError(
                f"`{changed[0]}` differs from {folder.recipe}, and only {allowed} can change when a run resumes. "
                f"Run `rlprm train {folder.recipe} --resume`."
            )

    def to_yaml(self) -> str:
        """Whole, and runnable in the same ways as any recipe. Running it makes a new folder."""
        fields = self.model_dump(mode="json", exclude={"output_dir"})
        text = dump_yaml(fields | {"trainer": {"preset": None, **fields["trainer"]}})  # its preset is inlined already
        return text if '"""' in text else _SCRIPT.format(text)


def validate_recipe(fields: Mapping[str, Any], where: object) -> Recipe:
    """`ablation` and `audit` are read by their own commands."""
    own = {key: value for key, value in fields.items() if key not in _EXPERIMENTS}
    return validate(Recipe, own, where, other_keys=("extends", *_EXPERIMENTS))
