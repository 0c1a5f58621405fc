"""A trainer's inputs, before a model loads: its rewards are gathered, and what cannot be honoured is refused."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from trl import GRPOConfig

from rlprm.credit import PluginRule
from rlprm.credit.steps import ProcessGrpo
from rlprm.credit.tree import TreeGrpo, TreeRule
from rlprm.credit.turns import Gigpo
from rlprm.errors import UserError, suggest
from rlprm.rewards.base import BaseReward, CallReward, Setup
from rlprm.rewards.environment import EnvironmentReward, TurnReward
from rlprm.rewards.manager import AnyReward, RewardManager, as_reward
from rlprm.rollout.environments import Environments
from rlprm.rollout.toolbox import ToolSettings
from rlprm.rollout.trees import TreeSettings
from rlprm.tools.base import Tool
from rlprm.trainers.ppo_config import PPOConfig
from rlprm.types import Problem

LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")

_VALIDATION_METRICS = ("accuracy", "parsable", "exact_match", "f1", "reward", "/mean")
_CHOICES = {
    "loss_type": LOSS_TYPES,
    "scale_rewards": ("group", "batch", "none"),
    "importance_sampling_level": ("token", "sequence"),
    "vllm_mode": ("colocate", "server"),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}

# Reasons, and the arguments (or their prefixes) that must keep their defaults for each.
_UNSUPPORTED = {
    "rollouts are sampled by rlprm, which takes temperature, top_p, top_k and min_p": (
        "vllm_structured_outputs", "use_transformers_", "transformers_continuous_batching_config", "generation_kwargs",
        "cache_implementation", "repetition_penalty", "torch_compile",
    ),
    "ranks sample for different lengths of time, which needs each to hold all the weights": (
        "ds3_gather_for_generation", "fsdp", "parallelism_config",
    ),
    "validation measures greedy accuracy, and the best model is saved as best/": (
        "load_best_model_at_end", "eval_accumulation_steps", "batch_eval_metrics",
        "bf16_full_eval", "fp16_full_eval", "prediction_loss_only",
    ),
    "the order of problems follows from the seed and the update's number": (
        "ignore_data_skip", "train_sampling_strategy", "remove_unused_columns", "dataloader_drop_last",
    ),
    "the policy's loss has no use for it": ("label_smoothing_factor", "neftune_noise_alpha"),
    "tokens are counted as `num_tokens`": ("include_num_input_tokens_seen",),
}  # fmt: skip


def check_combination(
    args: GRPOConfig,
    rewards: RewardManager,
    tools: Sequence[Tool],
    tree: TreeSettings | None,
    resample_flat: int,
    sample_ahead: bool = False,
    environments: Environments | None = None,
) -> None:
    has_tools, has_critic = bool(tools or environments), isinstance(args, PPOConfig)
    setup = Setup(args, [each.reward for each in rewards], has_critic, has_tools, bool(tree), environments)
    check_arguments(args, by_token=setup.has_critic or credits_tokens(rewards))
    for each in rewards:
        if isinstance(each.rule, TreeRule) and not tree:
            raise UserError(f"The reward '{each.name}' compares the branches of a tree. Add a `tree` section.")
        if isinstance(each.reward, CallReward) and not has_tools:
            raise UserError(f"The reward '{each.name}' scores tool calls, and there are no tools. Add `tools`.")
        if setup.has_critic and isinstance(each.rule, ProcessGrpo | Gigpo | PluginRule):
            raise UserError(
                f"The rule '{each.rule.rule}' gives advantages, and PPO has a critic for that. As rewards, they "
                f"could pay PPO for every extra step. Use GRPO, or give '{each.name}' a rule such as survivor."
            )
    if sample_ahead and environments:
        raise UserError("sample_ahead would run the environment in another thread. Remove it.")
    if sample_ahead:
        _check_sampling_ahead(args)
    if tree:
        _check_tree(args, tree)
    if setup.has_critic and tree:
        raise UserError("PPO has a critic where trees have siblings, and would count shared steps twice. Choose one.")
    if setup.has_critic and resample_flat:
        raise UserError("PPO learns from a group of equal rewards too. Remove `resample_flat`.")
    for reward in setup.rewards:
        reward.check_setup(setup)


def check_problems(
    problems: Sequence[Problem], rewards: RewardManager, tools: Sequence[Tool], environments: Environments | None = None
) -> None:
    tools = [*tools, *(tool for each in environments or () for tool in each.tools)]
    for tool in tools:
        tool.check(problems)
    for each in rewards:
        each.reward.check(problems)
        if isinstance(each.reward, CallReward):
            each.reward.check_tools(problems, {tool.name for tool in tools})


def turn_limited(settings: ToolSettings | None, args: GRPOConfig) -> ToolSettings | None:
    """TRL's `max_tool_calling_iterations` is our `max_turns`."""
    if (turns := args.max_tool_calling_iterations) is None:
        return settings
    if turns < 1:
        raise UserError(f"trainer.max_tool_calling_iterations is {turns}. Make it 1 or more.")
    return (settings or ToolSettings()).model_copy(update={"max_turns": turns})


def all_rewards(
    given: AnyReward | Sequence[AnyReward] | None, tokenizers: Any, args: GRPOConfig, offered: Sequence[BaseReward]
) -> RewardManager:
    """`offered` are an environment's own. They are added at a weight of 1, unless one of their kind is given."""
    listed = (
        list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given] * (given is not None)
    )
    tokenizers = tokenizers if isinstance(tokenizers, list) else [tokenizers] * len(listed)
    if len(tokenizers) != len(listed):
        raise UserError(
            "reward_processing_classes must have an entry for each of reward_funcs. Use None for a function."
        )
    rewards = list(map(as_reward, listed, tokenizers))  # type: ignore[arg-type]
    added = [] if any(isinstance(each, EnvironmentReward | TurnReward) for each in rewards) else list(offered)
    return RewardManager(rewards + added, args.reward_weights and [*args.reward_weights, *[1.0] * len(added)])


def credits_tokens(rewards: RewardManager) -> bool:
    """Whether advantages can differ within a rollout."""
    return any(not isinstance(each.rule, TreeGrpo | None) for each in rewards)


def _check_tree(args: GRPOConfig, tree: TreeSettings) -> None:
    if tree.chains >= args.num_generations:
        raise UserError(
            f"tree.chains is {tree.chains}, which leaves no room for a fork among {args.num_generations} leaves. "
            "Lower it, or raise trainer.num_generations."
        )
    if tree.choose == "untried" and args.use_vllm:
        raise UserError("tree.choose: untried steers single tokens, which needs rlprm's sampler. Remove use_vllm.")
    if args.per_device_train_batch_size % args.num_generations:
        raise UserError(
            "A tree is packed whole, so that its trunk is computed once. Make trainer.per_device_train_batch_size a "
            "multiple of trainer.num_generations."
        )


def check_arguments(args: GRPOConfig, by_token: bool) -> None:
    for field in fields(args):
        for reason, prefixes in _UNSUPPORTED.items():
            value = getattr(args, field.name)
            if field.name.startswith(prefixes) and value != field.default and (value or field.default):
                raise UserError(f"trainer.{field.name} is not supported: {reason}. Remove it.")
    for name, choices in _CHOICES.items():
        if (value := getattr(args, name)) not in choices:
            raise UserError(f"trainer.{name} cannot be '{value}'. {suggest(str(value), choices)}")
    if args.num_generations_eval not in (None, 1):
        raise UserError("trainer.num_generations_eval is not supported: validation is greedy. Remove it, or make it 1.")
    if args.metric_for_best_model is not None and not args.metric_for_best_model.endswith(_VALIDATION_METRICS):
        raise UserError("trainer.metric_for_best_model must name a validation metric, such as accuracy or reward.")
    if args.n_gpu > 1:
        raise UserError(
            "This one process sees several GPUs. Use `accelerate launch`, or set CUDA_VISIBLE_DEVICES to one."
        )
    _check_ranges(args)
    _check_vllm(args)
    _check_batches(args)
    if by_token:
        _check_step_credit_survives(args)


def micro_batches_per_generation(args: GRPOConfig) -> int:
    """How many forward and backward passes one generation batch feeds."""
    return args.steps_per_generation * args.num_iterations


def is_between_generations(args: GRPOConfig, updates: int) -> bool:
    """Whether all the rollouts so far are used up, so that a checkpoint would resume exactly."""
    return not updates * args.gradient_accumulation_steps % micro_batches_per_generation(args)


def _check_ranges(args: GRPOConfig) -> None:
    for name in ("temperature", "top_p", "max_completion_length", "num_iterations", "per_device_eval_batch_size"):
        if not (getattr(args, name) or 0) > 0:
            raise UserError(f"trainer.{name} is {getattr(args, name)}. Make it more than 0.")
    for name in ("top_k", "beta", "learning_rate"):
        if (getattr(args, name) or 0) < 0:
            raise UserError(f"trainer.{name} is {getattr(args, name)}. Make it 0 or more.")
    if args.max_steps == 0 or (args.max_steps < 0 and args.num_train_epochs <= 0):
        raise UserError("trainer.max_steps leaves nothing to train. Make it, or trainer.num_train_epochs, more than 0.")


def _check_vllm(args: GRPOConfig) -> None:
    if not args.use_vllm:
        for field in fields(args):
            if field.name.startswith("vllm_") and getattr(args, field.name) != field.default:
                raise UserError(f"trainer.{field.name} has no effect without vLLM. Set trainer.use_vllm, or remove it.")
    elif args.vllm_importance_sampling_correction and (args.top_p < 1 or args.top_k or args.min_p):
        raise UserError(
            "With top_p, top_k or min_p, vLLM's log-probabilities are over fewer tokens than ours, which would "
            "bias the importance correction. Remove them, or set trainer.vllm_importance_sampling_correction to false."
        )


def _check_sampling_ahead(args: GRPOConfig) -> None:
    if not (args.use_vllm and args.vllm_mode == "server" and args.vllm_importance_sampling_correction):
        raise UserError("sample_ahead needs vLLM in server mode, with trainer.vllm_importance_sampling_correction.")
    if micro_batches_per_generation(args) != args.gradient_accumulation_steps:
        raise UserError(
            "sample_ahead needs one update for each generation batch. Remove trainer.num_iterations, "
            "trainer.steps_per_generation and trainer.generation_batch_size."
        )


def _check_batches(args: GRPOConfig) -> None:
    rollouts = args.per_device_train_batch_size * args.steps_per_generation
    if rollouts % args.num_generations:
        raise UserError(
            f"Each rank would sample {rollouts} rollouts at a time, which is no whole number of groups of "
            f"{args.num_generations}. Make trainer.per_device_train_batch_size times "
            "trainer.gradient_accumulation_steps a multiple of trainer.num_generations."
        )
    if args.loss_type == "bnpo" and args.steps_per_generation > 1:
        raise UserError(
            "trainer.loss_type: bnpo weighs tokens by the micro-batch they fall in, and rlprm forms micro-batches by "
            "group where TRL does by length. Use dapo, which is bnpo over the whole update."
        )
    cycle = micro_batches_per_generation(args)
    if args.save_strategy == "steps" and args.gradient_accumulation_steps % cycle:
        between_saves = args.save_steps * args.gradient_accumulation_steps
        if args.save_steps < 1 or between_saves % cycle:
            raise UserError(
                "trainer.save_steps would save while rollouts are still in use, and such a checkpoint does not resume "
                f"exactly. Make it times trainer.gradient_accumulation_steps a multiple of {cycle}."
            )


def _check_step_credit_survives(args: GRPOConfig) -> None:
    conflicts = {
        "importance_sampling_level: sequence": args.importance_sampling_level == "sequence",
        "loss_type: vespo": args.loss_type == "vespo",
        "off_policy_mask_threshold": args.off_policy_mask_threshold is not None,
    }
    for setting, is_set in conflicts.items():
        if is_set:
            raise UserError(
                f"trainer.{setting} takes one advantage for a whole rollout, and would erase step credit. "
                "Remove it, or train with GRPO on whole-rollout rewards alone."
            )
