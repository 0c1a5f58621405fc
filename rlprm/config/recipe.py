"""The typed recipe, and what is made from it: the grader and the trainer's config."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from importlib.util import find_spec
from operator import not_
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_type_hints

import torch
from more_itertools import always_iterable
from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from transformers.integrations import integration_utils
from trl import GRPOConfig

from rlprm.client import EndpointSettings
from rlprm.config.data import EPISODES, DataSettings
from rlprm.config.resolve import RecipePaths, nest, read_recipe, spelt_out
from rlprm.config.rewards import PrmCheckSettings, PrmSpec, RewardSpec, build_rewards
from rlprm.config.tools import AsList, EnvironmentSpec, ToolsSpec
from rlprm.errors import UserError, suggest
from rlprm.files.yaml import dump_yaml
from rlprm.models.loading import LoraSettings, bf16_is_fast, quantization
from rlprm.rollout.environments import Environments
from rlprm.rollout.grading import Grader
from rlprm.rollout.prompts import SYSTEM_PROMPT
from rlprm.rollout.steps import StepSettings
from rlprm.rollout.toolbox import ToolSettings
from rlprm.rollout.trees import TreeSettings
from rlprm.runs.folder import RunFolder
from rlprm.runs.ranks import start_deepspeed_on_cpu
from rlprm.runs.tracking import WandbSettings
from rlprm.search.base import Method, SearchSettings
from rlprm.settings import Settings, validate
from rlprm.trainers.callbacks.stopping import Budget
from rlprm.trainers.rl.grpo import GRPOTrainer
from rlprm.trainers.rl.ppo import PPOTrainer
from rlprm.trainers.supervised.fit import COMMON_ARGUMENTS
from rlprm.trainers.supervised.rlag import RlagSettings
from rlprm.trainers.supervised.warm_start import WarmStartSettings

_SCRIPT = 'launch: 0; import rlprm; rlprm.launch(__file__); r"""\n{}# """\n'
_EXPERIMENTS = ("ablation", "audit")
_TRAINERS: dict[str, type[GRPOTrainer]] = {"grpo": GRPOTrainer, "ppo": PPOTrainer}
_SET_ELSEWHERE = {
    "seed": "Set `seed`, at the top of the recipe.",
    "output_dir": "Set `output_dir`, at the top of the recipe.",
    "reward_weights": "Give each reward its `weight`.",
    "resume_from_checkpoint": "Pass --resume.",
    "save_only_model": "Checkpoints are for resuming; the model alone is saved as final/.",
    "use_cpu": "A GPU is used if there is one; hide it with CUDA_VISIBLE_DEVICES=.",
    "pad_to_multiple_of": "Rollouts are packed, not padded.",
    "hub_token": "Recipes are saved and logged, so run `hf auth login` instead.",
}
_AT_LEAST_ONE = (
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "num_generations",
    "steps_per_generation",
)


class SearchSpec(SearchSettings):
    methods: Annotated[Annotated[list[Method], Field(min_length=1)] | None, AsList] = None
    """By default all that the scorer allows."""
    curve: Annotated[list[Annotated[int, Field(gt=0, le=1024)]], AsList] = []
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
    quantize: Literal["4bit", "8bit"] | None = Field(default=None, exclude_if=not_)
    """QLoRA: the weights under the adapter are held in so many bits. It needs `rlprm[quantize]`."""
    data: DataSettings
    system_prompt: str | None = SYSTEM_PROMPT
    """null for none."""
    steps: StepSettings = StepSettings()
    """How completions are cut into steps."""
    tools: Annotated[ToolsSpec | None, BeforeValidator(lambda value: spelt_out("tools", value))] = None
    """That the policy may call."""
    environment: Annotated[EnvironmentSpec | None, BeforeValidator(lambda value: spelt_out("environment", value))] = (
        Field(default=None, exclude_if=not_)
    )
    """As TRL's `environment_factory`. By default there is then no system prompt, and `data.train` is `episodes`."""
    tree: TreeSettings | None = None
    """Sample each group as trees."""
    warm_start: WarmStartSettings | None = None
    """Supervised training on gold steps, before RL."""
    rewards: list[RewardSpec] = Field(min_length=1)
    prm_check: PrmCheckSettings | None = PrmCheckSettings()
    """Before RL, a PRM must rank the policy's rollouts better than chance, and not clearly worse than a baseline."""
    trainer: dict[str, Any]
    """`algorithm` (grpo or ppo), and the arguments of its config."""
    budget: Budget | None = None
    """In place of trainer.max_steps, num_train_epochs and eval_steps."""
    resample_flat: int = Field(default=0, ge=0, le=100)
    """How many times a group that no reward tells apart is replaced by one for another problem."""
    sample_ahead: bool = Field(default=False, exclude_if=not_)
    """A vLLM server samples the next batch during each update, from weights that are one update old."""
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

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_an_environment(cls, given: Any) -> Any:
        if not (
            isinstance(given, dict) and given.get("environment") and isinstance(data := given.get("data", {}), dict)
        ):
            return given
        return {"system_prompt": None, **given, "data": {"train": EPISODES, **data}}

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.quantize and not self.lora:
            raise ValueError("quantised weights cannot be trained; set `lora`, or remove `quantize`")
        if self.quantize and self.trainer.get("use_vllm"):
            raise ValueError("vLLM would hold the weights unquantised; remove `quantize` or trainer.use_vllm")
        if self.trainer.get("max_tool_calling_iterations") is not None:
            raise ValueError("trainer.max_tool_calling_iterations is `max_turns` here, under `tools` or `environment`")
        if not self.environment:
            if any(each.source == EPISODES for each in self.data.train):
                raise ValueError(
                    f"the source `{EPISODES}` has no questions; add an `environment`, or write ./{EPISODES}"
                )
        elif self.tools and self.tools.model_dump(include=set(ToolSettings.model_fields), exclude_defaults=True):
            raise ValueError("beside an environment, move the settings of `tools` under `environment`")
        elif self.warm_start and not self.warm_start.sampled:
            raise ValueError("an environment has no gold solutions; set warm_start.sampled, or `warm_start` to null")
        return self

    @property
    def environments(self) -> Environments | None:
        return self.environment.built if self.environment else None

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
        left_out = nest(dict.fromkeys(["output_dir", "prm_check", *may_change], True))
        old, new = (recipe.model_dump(exclude=left_out) for recipe in (saved_recipe(folder.recipe), self))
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


def saved_recipe(file: Path) -> Recipe:
    return validate_recipe(read_recipe(str(file), {})[0], file)


def grader(recipe: Recipe) -> Grader:
    """The recipe's outcome reward, whose settings decide what counts as right. No other reward is built."""
    outcomes = [spec for spec in recipe.rewards if spec.is_outcome]
    return build_rewards(outcomes[:1]).grader if outcomes else Grader()


def algorithm(recipe: Recipe) -> str:
    if (name := str(recipe.trainer.get("algorithm", "grpo"))) not in _TRAINERS:
        raise UserError(f"trainer.algorithm cannot be '{name}'. {suggest(name, _TRAINERS)}")
    return name


def trainer_class(recipe: Recipe) -> type[GRPOTrainer]:
    return _TRAINERS[algorithm(recipe)]


def trainer_arguments(recipe: Recipe) -> dict[str, Any]:
    """Keywords for the trainer's config, checked for name and type."""
    config = trainer_class(recipe).config_class
    given = {name: _typed(config, name, value) for name, value in recipe.trainer.items() if name != "algorithm"}
    on_cpu = not torch.cuda.is_available()
    defaults: dict[str, Any] = {
        "seed": recipe.seed,
        "use_cpu": on_cpu,
        "bf16": bf16_is_fast() and not given.get("fp16"),
        "num_generations_eval": 1,
        **COMMON_ARGUMENTS,
    }
    if on_cpu and "gradient_checkpointing" not in given:
        defaults["activation_checkpointing"] = False
    if recipe.data.validation is not None:
        defaults["eval_strategy"] = "steps" if given.get("eval_steps") else "epoch"
    return defaults | given | (recipe.budget.trainer_arguments(given) if recipe.budget else {})


def model_options(recipe: Recipe) -> dict[str, Any]:
    """Keywords for `from_pretrained`. Weights that are trained stay in float32; frozen ones need not."""
    arguments = trainer_arguments(recipe)
    dtype = "bfloat16" if arguments["bf16"] and recipe.lora else "float32"
    trust = arguments.get("trust_remote_code", False)
    options = {"dtype": dtype, "trust_remote_code": trust}
    if recipe.quantize:
        if find_spec("bitsandbytes") is None:
            raise UserError("`quantize` needs bitsandbytes. Install rlprm[quantize].")
        options["quantization_config"] = quantization(recipe.quantize, dtype)
    return options | (arguments.get("model_init_kwargs") or {})


def hub_options(recipe: Recipe) -> dict[str, Any]:
    """Those that say which files are the model's, for its tokenizer, its config and any frozen copy."""
    options = model_options(recipe.model_copy(update={"quantize": None}))
    return {key: value for key, value in options.items() if key in ("trust_remote_code", "revision")}


def make_config(recipe: Recipe, output_dir: str) -> GRPOConfig:
    """This also joins the process group, when there is one."""
    arguments = trainer_arguments(recipe)
    # W&B is run by the tracker; transformers' own callback would log everything a second time.
    arguments["report_to"] = [name for name in trackers(recipe) if name != "wandb"]
    if arguments.get("sync_ref_model") and (recipe.lora or not arguments.get("beta")):
        raise UserError(
            "trainer.sync_ref_model needs a reference model of its own. Set trainer.beta, and `lora: null`."
        )
    start_deepspeed_on_cpu()
    try:
        return trainer_class(recipe).config_class(output_dir=output_dir, **arguments)
    except ImportError as error:
        remedy = "Install rlprm[deepspeed]." if "deepspeed" in str(error).lower() else "Install it."
        raise UserError(f"trainer: {str(error).strip().rstrip('.')}. {remedy}") from None
    except ValueError as error:
        raise UserError(f"trainer: {error}") from None


def trackers(recipe: Recipe) -> list[str]:
    """Those of `report_to`. One that cannot be used is refused."""
    named = [name for name in always_iterable(recipe.trainer.get("report_to") or ()) if name != "none"]
    known, usable = integration_utils.INTEGRATION_TO_CALLBACK, integration_utils.get_available_reporting_integrations()
    # transformers leaves these out of its list at times.
    unlisted = {
        "azure_ml": integration_utils.is_azureml_available(),
        "flyte": integration_utils.is_flytekit_available(),
    }
    for name in named:
        if name not in known:
            raise UserError(f"trainer.report_to cannot be '{name}'. {suggest(name, known)}")
        if name != "wandb" and name not in usable and not unlisted.get(name):
            raise UserError(f"trainer.report_to: {name} is not installed, or not set up. Install it, or leave it out.")
    return named


def _typed(config_class: type[GRPOConfig], name: str, value: Any) -> Any:
    if name in _SET_ELSEWHERE:
        raise UserError(f"trainer.{name} cannot be set. {_SET_ELSEWHERE[name]}")
    known = {field.name: field.type for field in fields(config_class)}
    if name not in known and name in {field.name for field in fields(PPOTrainer.config_class)}:
        raise UserError(f"trainer.{name} is PPO's. Remove it, or set trainer.preset to ppo.")
    if name not in known:
        raise UserError(f"unknown key 'trainer.{name}'. {suggest(str(name), known)}")
    annotation = get_type_hints(config_class)[name] if isinstance(known[name], str) else known[name]
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, allow_inf_nan=False)
    try:
        typed = TypeAdapter(list[annotation], config=config).validate_python([value])[0]  # type: ignore[valid-type]
    except ValidationError as error:
        raise UserError(f"trainer.{name}: {error.errors()[0]['msg']} (it is {value!r}).") from None
    if name in _AT_LEAST_ONE and typed is not None and typed < 1:
        raise UserError(f"trainer.{name} is {typed}. Make it 1 or more.")
    return typed
