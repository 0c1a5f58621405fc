"""A recipe's policy, for sampling outside a training run."""

from collections.abc import Sequence

from transformers import AutoModelForCausalLM

from rlprm.models.loading import load_tokenizer
from rlprm.models.placement import Placement
from rlprm.pipeline.recipe import Recipe
from rlprm.pipeline.rewards import RewardSpec, build_plugin
from rlprm.pipeline.trainer_config import model_options
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rollout.backend import frozen_backend
from rlprm.rollout.chains import Chains
from rlprm.rollout.policy import FrozenPolicy
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.sampling import Sampling
from rlprm.tools.base import Tool

_COMPLETION_TOKENS, _BATCH = 256, 96


def make_prompter(recipe: Recipe, tools: Sequence[Tool]) -> Prompter:
    tokenizer = load_tokenizer(recipe.model, model_options(recipe)["trust_remote_code"])
    return Prompter(tokenizer, recipe.system_prompt, recipe.trainer.get("chat_template_kwargs"), tools, recipe.tools)


def frozen_policy(recipe: Recipe, weights: str, tools: Sequence[Tool]) -> FrozenPolicy:
    """It is prompted, sampled and cut into steps as in training. `weights` is the model's name or folder."""
    options, given = model_options(recipe), recipe.trainer
    placement = Placement(precision="float32" if given.get("bf16") is False else "auto")
    model = placement.load(AutoModelForCausalLM, weights, trust_remote_code=options["trust_remote_code"])
    prompter, own_ends = make_prompter(recipe, tools), model.generation_config.eos_token_id
    ends = {prompter.end_token, prompter.tokenizer.eos_token_id, *(own_ends if isinstance(own_ends, list) else ())}
    filters = {name: given[name] for name in ("temperature", "top_p", "top_k", "min_p") if name in given}
    sampling = Sampling(given.get("max_completion_length") or _COMPLETION_TOKENS, tuple(sorted(ends)), **filters)
    chains = Chains(prompter, sampling, recipe.steps, size=1)
    return FrozenPolicy(recipe.model, frozen_backend(model), chains, given.get("per_device_eval_batch_size") or _BATCH)


def grader(recipe: Recipe) -> OutcomeReward:
    """The recipe's outcome reward, whose settings decide what counts as right."""
    built = (build_plugin(spec) for spec in recipe.rewards if is_outcome(spec))
    return next((reward for reward in built if isinstance(reward, OutcomeReward)), None) or OutcomeReward()


def is_outcome(spec: RewardSpec) -> bool:
    return str(spec.use).endswith(":OutcomeReward")
