"""The `trainer` section of a recipe as a trainer's config, with defaults that suit the device."""

from dataclasses import fields
from typing import Any, get_type_hints

import torch
from pydantic import ConfigDict, TypeAdapter, ValidationError
from transformers.integrations.integration_utils import (
    INTEGRATION_TO_CALLBACK,
    get_available_reporting_integrations,
    is_azureml_available,
    is_flytekit_available,
)
from trl import GRPOConfig

from rlprm.config.recipe import Recipe
from rlprm.errors import UserError, suggest
from rlprm.models.loading import bf16_is_fast
from rlprm.runs.ranks import start_deepspeed_on_cpu
from rlprm.trainers.rl.grpo import GRPOTrainer
from rlprm.trainers.rl.ppo import PPOTrainer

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
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "disable_tqdm": False,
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
    return {"dtype": dtype, "trust_remote_code": trust, **(arguments.get("model_init_kwargs") or {})}


def make_config(recipe: Recipe, output_dir: str) -> GRPOConfig:
    """This also joins the process group, when there is one."""
    arguments = trainer_arguments(recipe)
    # W&B is run by the tracker; transformers' own callback would log everything a second time.
    arguments["report_to"] = [name for name in trackers(recipe) if name != "wandb"]
    if arguments.get("sync_ref_model") and (recipe.lora or not arguments.get("beta")):
        raise UserError(
            "trainer.sync_ref_model needs a reference model of its own. Set trainer.beta, and `lora: null`."
        )
    check_trackers(recipe)
    start_deepspeed_on_cpu()
    try:
        return trainer_class(recipe).config_class(output_dir=output_dir, **arguments)
    except ImportError as error:
        remedy = "Install rlprm[deepspeed]." if "deepspeed" in str(error).lower() else "Install it."
        raise UserError(f"trainer: {str(error).strip().rstrip('.')}. {remedy}") from None
    except ValueError as error:
        raise UserError(f"trainer: {error}") from None


def trackers(recipe: Recipe) -> list[str]:
    named = recipe.trainer.get("report_to") or []
    return [name for name in ([named] if isinstance(named, str) else named) if name != "none"]


def check_trackers(recipe: Recipe) -> None:
    unlisted = {"azure_ml": is_azureml_available(), "flyte": is_flytekit_available()}  # by transformers, at times
    for name in trackers(recipe):
        if name not in INTEGRATION_TO_CALLBACK:
            raise UserError(f"trainer.report_to cannot be '{name}'. {suggest(name, INTEGRATION_TO_CALLBACK)}")
        if name != "wandb" and name not in get_available_reporting_integrations() and not unlisted.get(name):
            raise UserError(f"trainer.report_to: {name} is not installed, or not set up. Install it, or leave it out.")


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
