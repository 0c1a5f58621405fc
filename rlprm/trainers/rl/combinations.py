"""Which rewards, kinds of rollout and trainers go together. The rest are refused before a model loads."""

from collections.abc import Sequence

from trl import GRPOConfig

from rlprm.credit import TreeRule
from rlprm.credit.process_grpo import ProcessGrpo
from rlprm.errors import UserError
from rlprm.rewards.base import CallReward
from rlprm.rewards.expert import ExpertStepReward
from rlprm.rewards.panel import RewardPanel
from rlprm.rewards.sprm import SprmReward
from rlprm.rewards.tool_calls import ReferenceCallReward
from rlprm.rollout.trees import TreeSettings
from rlprm.tools.base import Tool
from rlprm.trainers.ppo_config import PPOConfig
from rlprm.trainers.rl.arguments import check_arguments, micro_batches_per_generation
from rlprm.types import Problem


def check_combination(
    args: GRPOConfig, panel: RewardPanel, tools: Sequence[Tool], tree: TreeSettings | None, resample_flat: int
) -> None:
    ppo = isinstance(args, PPOConfig)
    check_arguments(args, credits_tokens=ppo or panel.credits_tokens)
    for term in panel.terms:
        if isinstance(term.rule, TreeRule) and not tree:
            raise UserError(f"The reward '{term.name}' compares the branches of a tree. Add a `tree` section.")
        if isinstance(term.reward, CallReward) and not tools:
            raise UserError(f"The reward '{term.name}' scores tool calls, and there are no tools. Add `tools`.")
        if ppo and isinstance(term.rule, ProcessGrpo):
            raise UserError(
                f"Without its group baseline, process_grpo would pay PPO for every extra step. Give the reward "
                f"'{term.name}' another `credit`, such as survivor."
            )
    if (heads := sum(isinstance(term.reward, SprmReward) for term in panel.terms)) > 1:
        raise UserError("A policy has one SPRM head. Remove the other `sprm` reward.")
    if heads and args.vllm_enable_sleep_mode:
        raise UserError("SPRM needs the policy whole while vLLM samples. Remove trainer.vllm_enable_sleep_mode.")
    if tree:
        _check_tree(args, tree)
    if ppo and tree:
        raise UserError("PPO has a critic where trees have siblings, and would count shared steps twice. Choose one.")
    if ppo and resample_flat:
        raise UserError("PPO learns from a group of equal rewards too. Remove `resample_flat`.")
    if experts := [term.reward for term in panel.terms if isinstance(term.reward, ExpertStepReward)]:
        if ppo or tools or len(experts) > 1:
            raise UserError(
                "Expert steps compare one group's attempts at one written step, so they go with GRPO, with no tools, "
                "and with no second expert-step reward. Remove one of the two."
            )
        _check_handover(args, experts[0], has_successor=len(panel.terms) > 1, has_tree=bool(tree))


def check_problems(problems: Sequence[Problem], panel: RewardPanel, tools: Sequence[Tool]) -> None:
    panel.check(problems)
    for tool in tools:
        tool.check(problems)
    names = {tool.name for tool in tools}
    for term in panel.terms:
        if isinstance(term.reward, ReferenceCallReward):
            term.reward.check_tools(problems, names)


def _check_tree(args: GRPOConfig, tree: TreeSettings) -> None:
    if tree.chains >= args.num_generations:
        raise UserError(
            f"tree.chains is {tree.chains}, which leaves no room for a fork among {args.num_generations} leaves. "
            "Lower it, or raise trainer.num_generations."
        )
    if args.per_device_train_batch_size % args.num_generations:
        raise UserError(
            "A tree is packed whole, so that its trunk is computed once. Make trainer.per_device_train_batch_size a "
            "multiple of trainer.num_generations."
        )


def _check_handover(args: GRPOConfig, expert: ExpertStepReward, has_successor: bool, has_tree: bool) -> None:
    if has_successor and expert.rounds is None:
        raise UserError(
            f"The reward '{expert.name}' scores single steps and the others score whole answers, so they take turns. "
            "Set its option `rounds` to how long it goes first, or remove the others."
        )
    if not has_successor and expert.rounds is not None:
        raise UserError(f"No reward follows '{expert.name}'. Add one such as outcome, or remove its option `rounds`.")
    passes = args.max_steps * args.gradient_accumulation_steps
    if expert.rounds and 0 < passes <= expert.rounds * micro_batches_per_generation(args):
        raise UserError(f"trainer.max_steps ends the run before '{expert.name}' hands over. Lower its option `rounds`.")
    if not has_successor and has_tree:
        raise UserError("A single step has nowhere to fork. Remove `tree`, or add a reward for whole answers.")
