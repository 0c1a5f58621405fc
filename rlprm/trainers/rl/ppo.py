"""PPO: GRPO's sampling and clipped loss, with advantages from a critic in place of a group."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlprm.errors import UserError
from rlprm.experience.advantages import compute_rewards, gae
from rlprm.experience.batches import MicroBatch, Sample, loss_mask
from rlprm.experience.generation import GenerationBatch
from rlprm.models.attention import share_if_possible
from rlprm.models.heads import Critic, Head, load_critic_body
from rlprm.models.loading import load_tokenizer
from rlprm.rewards.base import Reward
from rlprm.rewards.manager import AnyReward, ScoredGroup
from rlprm.trainers.ppo_config import PPOConfig
from rlprm.trainers.rl.grpo import GRPOTrainer

CRITIC_FORMAT = "1"


class PPOTrainer(GRPOTrainer):
    """Takes the arguments of `rlprm.GRPOTrainer`, with a `PPOConfig`. The critic is saved beside the policy."""

    config_class = PPOConfig
    has_critic = True

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: AnyReward | Sequence[AnyReward] | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(model, reward_funcs, *args, **options)
        self.beta = 0.0  # KL is in the rewards, so TRL must not add it to the loss
        self.critic = Critic(self.model, self._critic_body())
        metadata = {"rlprm_format": CRITIC_FORMAT, "model": self.args.critic_model or ""}
        self.add_head(Head("critic", self.critic, self.args.critic_learning_rate or self.args.learning_rate, metadata))

    def _samples(self, batch: GenerationBatch, drop_flat: bool) -> list[list[Sample]]:
        """With rewards where GRPO has advantages. A rollout of unknown outcome is left out, not taken as wrong."""
        needs_outcome = any(isinstance(each.reward, Reward) for each in self.rewards)

        def samples(scored: ScoredGroup) -> Iterator[Sample]:
            credits = compute_rewards(scored)
            for rollout, credit, total in zip(scored.group.rollouts, credits, scored.totals, strict=True):
                counted = total is not None or not needs_outcome
                end = None if len(self.heads) > 1 else credit.end  # a reward's own head learns from every step
                yield Sample(scored.group.seen_by(rollout).prompt_ids, rollout, credit.on_last_tokens(), counted, end)

        return [list(samples(scored)) for scored in batch.groups.values()]

    def _micro_batches(self, samples: list[list[Sample]]) -> list[MicroBatch]:
        batches = super()._micro_batches(samples)
        for batch in batches:
            self._estimate_advantages(batch)
        advantage_mean, advantage_variance = self._moments(batches, "advantages")
        _, return_variance = self._moments(batches, "returns")
        metrics = {
            "value/mean": self._moments(batches, "old_values")[0],
            "value/explained_variance": 1 - advantage_variance / return_variance if return_variance else 0.0,
        }
        self.rollout_log.note(metrics | ({"kl": self._moments(batches, "log_ratios")[0]} if self.args.beta else {}))
        for batch in batches if self.args.whiten_advantages else ():
            batch["advantages"] = (batch["advantages"] - advantage_mean) / (advantage_variance + 1e-8) ** 0.5
            batch["advantages"] *= loss_mask(batch)
        return batches

    def _note_old_policy(self, batch: MicroBatch) -> None:
        with self.critic.watching(self._backbone) as seen:
            batch["old_per_token_logps"] = self._logprobs(self.model, batch)
        batch["old_values"] = self._before_each_token(batch, *seen)

    def _estimate_advantages(self, batch: MicroBatch) -> None:
        args, mask, rewards = self.args, loss_mask(batch), batch["advantages"]
        if args.beta:
            batch["log_ratios"] = (batch["old_per_token_logps"] - batch["ref_per_token_logps"]) * mask
            rewards = rewards - args.beta * batch["log_ratios"]
        rows = zip(rewards.tolist(), batch["old_values"].tolist(), mask.tolist(), strict=True)
        batch["advantages"] = rewards.new_tensor([gae(*row, args.gamma, args.lam) for row in rows])
        batch["returns"] = batch["advantages"] + batch["old_values"]

    def _moments(self, batches: list[MicroBatch], name: str) -> tuple[float, float]:
        """The mean and variance over every rank's trained tokens."""
        values = torch.cat([batch[name][loss_mask(batch).bool()] for batch in batches]).double()
        sums = torch.stack([torch.ones_like(values).sum(), values.sum(), values.square().sum()])
        count, total, squares = self.accelerator.reduce(sums, "sum").tolist()
        mean = total / max(count, 1)
        return mean, max(squares / max(count, 1) - mean**2, 0.0)

    def _compute_loss(self, model: nn.Module, inputs: MicroBatch) -> Tensor:
        args = self.args
        with self.critic.watching(self._backbone) as seen:
            policy_loss = super()._compute_loss(model, inputs)
        values, old, returns = self._before_each_token(inputs, *seen), inputs["old_values"], inputs["returns"]
        clipped = old + (values - old).clamp(-args.cliprange_value, args.cliprange_value)
        errors = 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
        total = (errors * loss_mask(inputs)).sum()

        # A mean over all ranks' tokens, as in TRL's dapo loss.
        tokens_a_pass = inputs["num_items_in_batch"].clamp(min=1) / (args.world_size * args.steps_per_generation)
        value_loss = total / tokens_a_pass
        self.rollout_log.note({"value/loss": self.accelerator.reduce(value_loss.detach(), "mean").item()})
        return policy_loss + args.vf_coef * value_loss / self.current_gradient_accumulation_steps

    def _has_signal(self, batch: MicroBatch) -> bool:
        """The critic learns from any rollout that is counted."""
        return bool(batch["num_items_in_batch"])

    def _critic_body(self) -> PreTrainedModel | None:
        args = self.args
        if args.critic_model is None:
            return None
        if load_tokenizer(args.critic_model, args.trust_remote_code).get_vocab() != self._tokenizer.get_vocab():
            raise UserError(
                f"trainer.critic_model: {args.critic_model} has another tokenizer. Choose one with the policy's."
            )
        body = load_critic_body(args.critic_model, self.model, args.trust_remote_code)
        if args.activation_checkpointing:
            body.gradient_checkpointing_enable({"use_reentrant": False})
        self.shares_prefixes = self.shares_prefixes and share_if_possible(body, warn_for="the critic")
        return body
