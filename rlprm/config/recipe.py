"""The typed recipe, with its sections for tools, search and RLAG."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rlprm.client import EndpointSettings
from rlprm.config.data import DataSettings
from rlprm.config.resolve import RecipePaths, nest, read_recipe
from rlprm.config.rewards import PrmSpec, RewardSpec, build_rewards
from rlprm.errors import UserError
from rlprm.files.yaml import dump_yaml
from rlprm.models.loading import LoraSettings
from rlprm.plugins import load_plugin
from rlprm.rollout.grading import Grader
from rlprm.rollout.prompts import SYSTEM_PROMPT
from rlprm.rollout.steps import StepSettings
from rlprm.rollout.toolbox import ToolSettings
from rlprm.rollout.trees import TreeSettings
from rlprm.runs.folder import RunFolder
from rlprm.runs.tracking import WandbSettings
from rlprm.search.base import Method, SearchSettings
from rlprm.settings import Settings
from rlprm.tools.base import Search, Tool, as_tools
from rlprm.tools.calculator import calculator
from rlprm.trainers.callbacks.budget import Budget
from rlprm.trainers.supervised.rlag import RlagSettings
from rlprm.trainers.supervised.warm_start import WarmStartSettings
from rlprm.validation import validate

_SCRIPT = 'launch: 0; import rlprm; rlprm.launch(__file__); r"""\n{}# """\n'
_EXPERIMENTS = ("ablation", "audit")
_AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple | None) else [value])


class SearchToolSpec(Settings):
    knowledge: str | None = None
    """A knowledge base. Without one, each problem's own context is searched."""
    results: int = Field(default=2, gt=0)


class ToolsSpec(ToolSettings):
    use: Annotated[list[str], _AsList, Field(min_length=1)]
    """calculator, search, or a function as `file.py:name` or `module:name`."""
    search: SearchToolSpec = SearchToolSpec()

    @model_validator(mode="before")
    @classmethod
    def _names_alone(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _search_is_used(self) -> Self:
        if self.search != SearchToolSpec() and "search" not in self.use:
            raise ValueError("`search` has settings but is not in `use`")
        return self


def build_tools(spec: ToolsSpec | None) -> list[Tool]:
    if spec is None:
        return []
    built_in = {"calculator": lambda: calculator, "search": lambda: Search(spec.search.knowledge, spec.search.results)}
    tools = [built_in[name]() if name in built_in else load_plugin(name, "tool", built_in) for name in spec.use]
    return list(as_tools(tools).values())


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


class RlagSpec(RlagSettings):
    knowledge: str
    """The knowledge base that the policy is to learn."""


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

    @property
    def prms(self) -> dict[str, PrmSpec]:
        """By the names of their rewards."""
        return {spec.name: spec.prm for spec in self.rewards if spec.prm}

    @property
    def scorer(self) -> PrmSpec | None:
        """That a search would use."""
        return (self.search and self.search.scorer) or next(iter(self.prms.values()), None)

    def located(self, paths: RecipePaths) -> Self:
        located = paths.locate(self)
        _ = located.steps.splitter  # so that one that cannot be loaded is refused now
        return located

    def check_resumes(self, folder: RunFolder, may_change: Sequence[str]) -> None:
        """That this is the folder's recipe, but for the keys that `may_change`."""
        left_out = nest(dict.fromkeys(["output_dir", *may_change], True))
        old, new = (recipe.model_dump(exclude=left_out) for recipe in (saved_recipe(folder), self))
        if changed := [key for key in old if old[key] != new[key]]:
            raise UserError(
                f"`{changed[0]}` differs from {folder.recipe}, and only {' and '.join(may_change)} can change when a "
                f"run resumes. Run `rlprm train {folder.recipe} --resume`."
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


def saved_recipe(folder: RunFolder) -> Recipe:
    return validate_recipe(read_recipe(str(folder.recipe), {})[0], folder.recipe)


def grader(recipe: Recipe) -> Grader:
    """The recipe's outcome reward, whose settings decide what counts as right. No other reward is built."""
    outcomes = [spec for spec in recipe.rewards if spec.is_outcome]
    return build_rewards(outcomes[:1]).grader if outcomes else Grader()
