"""A recipe's policy, for sampling outside a training run."""

import logging
from collections.abc import Sequence

from transformers import AutoModelForCausalLM, PreTrainedModel

from rlprm.client import EndpointSettings
from rlprm.config.recipe import Recipe
from rlprm.config.rewards import RewardSpec, build_plugin
from rlprm.config.trainer import model_options, trainer_arguments
from rlprm.models.loading import Placement, load_config, load_tokenizer
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rollout.backend import Sampling, frozen_backend
from rlprm.rollout.chains import Chains, FrozenPolicy
from rlprm.rollout.prompts import ADD_A_TEMPLATE, Prompter
from rlprm.rollout.remote import EndpointBackend
from rlprm.tools.base import Tool
from rlprm.types import Problem

logger = logging.getLogger(__name__)

_COMPLETION_TOKENS, _BATCH = 256, 96


def make_prompter(recipe: Recipe, tools: Sequence[Tool]) -> Prompter:
    tokenizer = load_tokenizer(recipe.model, model_options(recipe)["trust_remote_code"])
    return Prompter(tokenizer, recipe.system_prompt, recipe.trainer.get("chat_template_kwargs"), tools, recipe.tools)


def check_prompt_lengths(
    recipe: Recipe, tools: Sequence[Tool], problems: Sequence[Problem], completion_tokens: int | None = None
) -> None:
    config = load_config(recipe.model, model_options(recipe)["trust_remote_code"])
    prompter = make_prompter(recipe, tools)
    prompter.check_lengths(problems, config, completion_tokens or _completion_tokens(recipe))
    if prompter.tokenizer.chat_template is None:
        logger.warning("%s has no chat template, so it is prompted in plain text. %s", recipe.model, ADD_A_TEMPLATE)


def make_chains(recipe: Recipe, tools: Sequence[Tool], model: PreTrainedModel | None) -> Chains:
    """Rollouts are prompted, sampled and cut into steps as in training."""
    prompter, own_ends = make_prompter(recipe, tools), model and model.generation_config.eos_token_id
    ends = {
        prompter.end_token,
        prompter.tokenizer.eos_token_id,
        *(own_ends if isinstance(own_ends, list) else [own_ends]),
    } - {None}
    given = trainer_arguments(recipe)
    filters = {name: given[name] for name in ("temperature", "top_p", "top_k", "min_p") if name in given}
    return Chains(prompter, Sampling(_completion_tokens(recipe), tuple(sorted(ends)), **filters), recipe.steps, size=1)


def frozen_policy(recipe: Recipe, weights: str, tools: Sequence[Tool]) -> FrozenPolicy:
    return sampling_from(frozen_model(recipe, weights), recipe, tools)


def frozen_model(recipe: Recipe, weights: str) -> PreTrainedModel:
    """`weights` is the model's name or folder."""
    placement = Placement(precision="float32" if recipe.trainer.get("bf16") is False else "auto")
    return placement.load(AutoModelForCausalLM, weights, trust_remote_code=model_options(recipe)["trust_remote_code"])


def sampling_from(model: PreTrainedModel, recipe: Recipe, tools: Sequence[Tool]) -> FrozenPolicy:
    return FrozenPolicy(recipe.model, frozen_backend(model), make_chains(recipe, tools, model), _batch_size(recipe))


def endpoint_policy(recipe: Recipe, endpoint: EndpointSettings, tools: Sequence[Tool]) -> FrozenPolicy:
    chains = make_chains(recipe, tools, None)
    backend = EndpointBackend(endpoint, recipe.model, chains.prompter.tokenizer)
    return FrozenPolicy(recipe.model, backend, chains, _batch_size(recipe))


def grader(recipe: Recipe) -> OutcomeReward:
    """The recipe's outcome reward, whose settings decide what counts as right."""
    built = (build_plugin(spec) for spec in recipe.rewards if is_outcome(spec))
    return next((reward for reward in built if isinstance(reward, OutcomeReward)), None) or OutcomeReward()


def is_outcome(spec: RewardSpec) -> bool:
    target = spec.use and spec.load()
    return issubclass(target if isinstance(target, type) else type(target), OutcomeReward)


def _completion_tokens(recipe: Recipe) -> int:
    return trainer_arguments(recipe).get("max_completion_length") or _COMPLETION_TOKENS


def _batch_size(recipe: Recipe) -> int:
    return trainer_arguments(recipe).get("per_device_eval_batch_size") or _BATCH
