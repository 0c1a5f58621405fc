"""GRPO with step-level credit.

The batching is ours and the loss is TRL's: groups stay whole and in order, so that their prompt is computed once.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from math import ceil, lcm
from time import perf_counter
from typing import Any

import torch
import trl
from accelerate.utils import set_seed
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel
from trl.models.utils import disable_gradient_checkpointing, unwrap_model_for_generation
from trl.trainer.utils import use_adapter

from rlprm.errors import UserError
from rlprm.experience.advantages import Credit, compute_advantages, update_trust
from rlprm.experience.batches import MicroBatch, Sample, advantages_by_token, collate, loss_mask, split_samples
from rlprm.experience.generation import Collector, GenerationBatch, make_collectors
from rlprm.experience.records import rollout_records
from rlprm.models.attention import enable_sharing, share_if_possible
from rlprm.models.heads import backbone_of
from rlprm.models.linears import fast_training
from rlprm.models.loading import evaluating, match_reference_adapter
from rlprm.models.logprobs import PackedRows, packed_logprobs
from rlprm.rewards.base import Phase, StepReward, UsesPolicy
from rlprm.rewards.environment import own_rewards
from rlprm.rewards.manager import AnyReward, RewardManager
from rlprm.rollout.backend import Backend, Sampling, local_backend
from rlprm.rollout.chains import Chains, FrozenPolicy
from rlprm.rollout.environments import Environments, Factory
from rlprm.rollout.prompts import SYSTEM_PROMPT, Prompter
from rlprm.rollout.remote import ServerBackend, vllm_backend
from rlprm.rollout.steps import StepSettings
from rlprm.rollout.toolbox import ToolSettings
from rlprm.rollout.trees import Trees, TreeSettings
from rlprm.runs.ranks import suit_deepspeed_to_device
from rlprm.tools.base import AnyTool, as_tools
from rlprm.trainers.callbacks.alarms import DriftAlarms, SkipIdleUpdates, WatchForStalls
from rlprm.trainers.ppo_config import PPOConfig
from rlprm.trainers.rl.checkpoints import CheckpointingTrainer
from rlprm.trainers.rl.datasets import Rows, as_problems, training_rows
from rlprm.trainers.rl.evaluation import Prediction, predict_answers, summarise_predictions, validation_rewards
from rlprm.trainers.rl.inputs import (
    all_rewards,
    check_combination,
    check_problems,
    credits_tokens,
    micro_batches_per_generation,
    turn_limited,
)
from rlprm.trainers.rl.logs import RolloutLog
from rlprm.types import Group, Problem

_SCHEDULE, _TRUST = "Schedule", "Trust"
"""Keys among the states that a checkpoint keeps in trainer_state.json."""


class GRPOTrainer(CheckpointingTrainer):
    """TRL's `GRPOTrainer`, where `reward_funcs` may also hold `Reward`, `StepReward` and `CallReward` objects.

    Datasets hold `Problem`s, rows with `question` and `answer`, or rows with TRL's `prompt`.

    Args:
        steps: how completions are cut into steps.
        system_prompt: put before problems that have no `prompt` column. With an environment, none by default.
        tools: functions that the policy may call, declared as in TRL; `rlprm.calculator` and `rlprm.Search()` are two.
        tool_settings: the format of calls, and limits on them. With an environment, it may be `EnvironmentSettings`.
        environment_factory: as in TRL. A turn is a step, and an environment's `get_turn_reward` scores it.
        reward_processing_classes: the tokenizers of reward models, as in TRL.
        tree: sample each group as trees, and not as independent chains.
        resample_flat: how many times a group that no reward tells apart is replaced by one for another problem.
        rest_problems: a problem whose group is all right or all wrong, with no other signal, sits out some epochs.
        stop_when_stalled: end training once nearly all groups have no signal, and say why in `stalled`.
        share_prefixes: compute each group's prompt once. A model that cannot do so exactly falls back, with a warning.
        sample_ahead: a vLLM server samples the next batch during each update, from weights that are one update old.
        **options: `processing_class`, `callbacks`, `optimizers`, `peft_config`, `quantization_config`, as in TRL.
    """

    config_class: type[trl.GRPOConfig] = trl.GRPOConfig
    has_critic = False
    _last_loaded_step: int
    _buffered_inputs: list[MicroBatch] | None

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: AnyReward | Sequence[AnyReward] | None = None,
        args: trl.GRPOConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | None = None,
        *,
        steps: StepSettings | None = None,
        system_prompt: str | None = SYSTEM_PROMPT,
        tools: Sequence[AnyTool] | None = None,
        tool_settings: ToolSettings | None = None,
        environment_factory: Factory | Mapping[str, Factory] | Environments | None = None,
        reward_processing_classes: Any = None,
        tree: TreeSettings | None = None,
        resample_flat: int = 0,
        rest_problems: bool = True,
        stop_when_stalled: bool = True,
        share_prefixes: bool = True,
        sample_ahead: bool = False,
        **options: Any,
    ) -> None:
        if options.get("rollout_func") is not None:
            raise UserError(
                "rlprm samples its own rollouts, so it takes no `rollout_func`. Move the function's turns into an "
                "`environment_factory`: `reset` gives the first observation, a method takes each action, and rewards "
                "read the instance from `environments`. For other ways to sample, see `tree` and `tools`."
            )
        args = args or self.config_class(use_cpu=not torch.cuda.is_available(), bf16=torch.cuda.is_available())
        if isinstance(args, PPOConfig) != self.has_critic:
            raise UserError(f"{type(self).__name__} takes a {self.config_class.__name__}, not a {type(args).__name__}.")
        tool_settings, offered = turn_limited(tool_settings, args), []
        if environment_factory is None or isinstance(environment_factory, Environments):  # a recipe lists its rewards
            self._environments = environments = environment_factory
        else:
            self._environments = environments = Environments(environment_factory, tool_settings)
            offered = own_rewards(environments)
            system_prompt = None if system_prompt == SYSTEM_PROMPT else system_prompt
        rewards = all_rewards(reward_funcs, reward_processing_classes, args, offered)
        steps, named_tools = steps or StepSettings(), list(as_tools(tools or ()).values())
        _ = steps.splitter  # so that one that cannot be loaded is refused now
        check_combination(args, rewards, named_tools, tree, resample_flat, sample_ahead, environments)
        self.rewards, self._graded = rewards, any(each.reward.reads_answers for each in rewards)
        rows = training_rows(train_dataset, args, has_environment=bool(environments))
        self.problems = as_problems(rows, "train_dataset", self._graded, environments=environments)
        self._validation = self._validation_sets(eval_dataset)
        rewards.grader.check(self.problems if tree and tree.until_solved else ())
        # Last, since a reward's `check` may keep what it sees.
        check_problems(self.problems, rewards, named_tools, environments)
        validation = [problem for problems, _ in self._validation.values() for problem in problems]

        suit_deepspeed_to_device(args)
        # TRL reads only the first prompt's form and the number of reward functions, and calls none of them.
        first = self.problems[0].columns.get("prompt", self.problems[0].query.question)
        placeholders = [_never_called] * len(args.reward_weights or rewards)
        super().__init__(
            model, placeholders, args, Dataset.from_dict({"prompt": [first]}), validation or None, **options
        )

        self.eval_dataset = self._first_eval_dataset = eval_dataset
        if not any(weight.requires_grad for weight in self.model.parameters()):  # before a head can hide it
            raise UserError(
                "Every weight of the policy is frozen, so training would not change it. Load an adapter with "
                "`PeftModel.from_pretrained(model, folder, is_trainable=True)`, or give a `peft_config`."
            )
        if self.use_vllm:
            set_seed(args.seed, device_specific=True)  # colocated, it has reseeded this process
        template_options = self.chat_template_kwargs
        prompter = Prompter(self._tokenizer, system_prompt, template_options, named_tools, tool_settings, environments)
        prompter.check_lengths([*self.problems, *validation], self.model.config, args.max_completion_length)
        end_tokens = tuple(dict.fromkeys([*self.eos_token_ids, prompter.end_token]))
        sampling = Sampling(
            args.max_completion_length, end_tokens, args.temperature, args.top_p, args.top_k, args.min_p
        )
        self.chains = chains = Chains(prompter, sampling, steps, args.num_generations)
        strategy = Trees(chains, tree, rewards.grader) if tree else chains
        rests = rest_problems and not self.has_critic and train_dataset is not None
        main = Phase(self.problems, strategy, resample_flat, rests=rests)
        self.collectors = make_collectors(main, chains, rewards, args)
        self.rollout_log = RolloutLog(
            self, [each.name for each in rewards], has_tools=bool(named_tools or environments)
        )
        self._backbone = backbone_of(self.model)
        self._attach_rewards()
        self._stalls = WatchForStalls(rewards, self.has_critic, stop_when_stalled, validates=bool(validation))
        self._idle_updates = SkipIdleUpdates()
        self.add_callback(DriftAlarms([each.name for each in rewards if each.reward.scope == StepReward.scope]))
        self.add_callback(self._stalls)
        self.add_callback(self._idle_updates)
        match_reference_adapter(self.model)
        self.shares_prefixes = share_prefixes and share_if_possible(self.model, warn_for="the policy")
        if self.shares_prefixes and self.ref_model:
            enable_sharing(self.accelerator.unwrap_model(self.ref_model))
        self._server = ServerBackend(self.vllm_generation) if sample_ahead else None
        self._needed_tokens: Tensor | None = None

    @property
    def stalled(self) -> str | None:
        """Why training ended early for want of signal, with the remedy; or None."""
        return self._stalls.reason

    # One step, in the order in which it runs.

    def training_step(self, model: nn.Module, tick: Any, num_items_in_batch: Any = None) -> Tensor:
        # Entered only once the rollouts are ready, since the mode slows the many small operations of sampling.
        with ExitStack() as self._update_modes:
            return super().training_step(model, tick, num_items_in_batch)

    def _prepare_inputs(self, _tick: Any) -> MicroBatch:
        args = self.args
        generation, place = divmod(self._step, micro_batches_per_generation(args))
        if place == 0 or self._buffered_inputs is None:
            self._buffered_inputs = self._generate_and_score_completions(generation)
        return self._buffered_inputs[place % args.steps_per_generation]

    def _generate_and_score_completions(self, generation: int) -> list[MicroBatch]:
        collector = self._collector_of(generation)
        start = perf_counter()
        with self._backend() as backend:
            batch = collector.collect(backend, generation)
        seconds = perf_counter() - start
        if collector.phase.rests:
            collector.rest_settled()
            self.rollout_log.note({"resting_problems": collector.schedule.resting})
        if self._server and self.state.global_step + 1 < self.state.max_steps:
            self._collector_of(generation + 1).sample_ahead(self._server, generation + 1)
        trust = update_trust(list(batch.groups.values()), across_ranks=True)
        self.rollout_log.note({f"rewards/{name}/trust": share for name, share in trust.items()})
        samples = self._samples(batch, drop_flat=collector.phase.min_std > 0)
        for name, learner in self.learners.items():
            targets = learner.observe(batch.judged_by(name), generation)
            for sample, own in zip(chain(*samples), targets or (), strict=False):
                sample.extras.update(own)
        micro_batches = self._micro_batches(samples)
        advantages = (row for each in micro_batches for row in advantages_by_token(each)[: each["real_rows"]].tolist())
        self.rollout_log.add(batch, list(rollout_records(batch, advantages)), seconds)
        return micro_batches

    def _collector_of(self, generation: int) -> Collector:
        return next(each for each in self.collectors if each.phase.until is None or generation < each.phase.until)

    def _samples(self, batch: GenerationBatch, drop_flat: bool) -> list[list[Sample]]:
        """(group, rollout)"""
        args, groups = self.args, list(batch.groups.values())
        credits = compute_advantages(groups, args.scale_rewards, args.multi_objective_aggregation, across_ranks=True)
        samples = []
        for (slot, scored), own in zip(batch.groups.items(), credits, strict=True):
            kept = [Credit.even(each.rollout, 0.0) for each in own] if drop_flat and slot in batch.flat else own
            seen_by = scored.group.seen_by
            samples.append([Sample(seen_by(c.rollout).prompt_ids, c.rollout, c.on_every_token()) for c in kept])
        return samples

    def _micro_batches(self, samples: list[list[Sample]]) -> list[MicroBatch]:
        parts = split_samples(samples, self.args.num_generations, self.args.per_device_train_batch_size)
        batches = [self._micro_batch(part) for part in parts]
        tokens = self.accelerator.reduce(sum(loss_mask(batch).sum() for batch in batches), "sum")
        return [{**batch, "num_items_in_batch": tokens} for batch in batches]

    def _micro_batch(self, samples: Sequence[Sample]) -> MicroBatch:
        args = self.args
        by_token = self.has_critic or credits_tokens(self.rewards)
        size, pad_id = args.per_device_train_batch_size, self._tokenizer.pad_token_id
        batch = collate(samples, size, pad_id, args.mask_truncated_completions, by_token, self.use_vllm)
        batch = {name: tensor.to(self.accelerator.device) for name, tensor in batch.items()}
        with torch.no_grad(), disable_gradient_checkpointing(self.model, args.activation_checkpointing_kwargs):
            self._note_old_policy(batch)
            if args.beta and self.ref_model is not None:
                batch["ref_per_token_logps"] = self._logprobs(self.ref_model, batch)
            elif args.beta:
                policy = self.accelerator.unwrap_model(self.model)
                with use_adapter(policy, "ref" if "ref" in policy.peft_config else None):
                    batch["ref_per_token_logps"] = self._logprobs(self.model, batch)
        return batch

    def _note_old_policy(self, batch: MicroBatch) -> None:
        if self.args.gradient_accumulation_steps % micro_batches_per_generation(self.args):  # used after it has moved
            batch["old_per_token_logps"] = self._logprobs(self.model, batch)

    def compute_loss(self, model: nn.Module, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Tensor:
        self._update_modes.enter_context(fast_training(self.model, self.args.bf16))
        if self._can_skip_tokens:
            self._needed_tokens = through_last_advantage(advantages_by_token(inputs))
        try:
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self._needed_tokens = None
        self.require_finite([loss], "The loss is")
        self._idle_updates.has_signal |= self._has_signal(inputs)
        return loss

    def _has_signal(self, batch: MicroBatch) -> bool:
        """Whether this pass can have a gradient on any rank. A collective call."""
        if self.beta or self._entropy_bonus_enabled or self.aux_loss_enabled:
            return True
        signals = (advantages_by_token(batch) * loss_mask(batch)).count_nonzero()
        signals += (batch.get("head_weights", 0) * batch["completion_mask"]).count_nonzero()
        return bool(self.accelerator.reduce(signals, "sum"))

    def _compute_loss(self, model: nn.Module, inputs: MicroBatch) -> Tensor:
        heads = [(each, each.head) for each in self.learners.values() if each.head]
        with ExitStack() as watching:
            outputs = [watching.enter_context(head.module.watching(self._backbone)) for _, head in heads]
            loss = super()._compute_loss(model, inputs)
        for (learner, head), seen in zip(heads, outputs, strict=True):
            # A head's loss sums over a generation batch, and gradients are averaged over ranks.
            passes = self.args.world_size * self.args.steps_per_generation
            head_loss = passes * learner.loss(self._before_each_token(inputs, *seen), inputs)
            self.rollout_log.note({f"{head.name}/loss": self.accelerator.reduce(head_loss.detach(), "mean").item()})
            loss = loss + head_loss / self.current_gradient_accumulation_steps
        return loss

    def _before_each_token(self, batch: MicroBatch, outputs: Tensor) -> Tensor:
        """From a head's outputs in the latest pass to (rows, completion tokens): those where each token was chosen."""
        if not self.shares_prefixes:
            return outputs[:, -batch["completion_ids"].size(1) - 1 : -1]
        return self._latest_rows.unpack(outputs[0, self._latest_rows.sources])

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not self.shares_prefixes:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, **options
            )
        self._latest_rows = self._pack(input_ids, attention_mask, logits_to_keep)
        with self.accelerator.autocast():
            logprobs, entropies = packed_logprobs(
                model,
                self._latest_rows,
                temperature=self.temperature,
                entropy=self._loss_reads_entropy,
                autocast_head=not self.args.cast_lm_head_to_fp32,
            )
        return logprobs, entropies, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.rollout_log.finish_row(logs)
        super().log(logs, start_time)

    # Validation.

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Logs `eval_accuracy` and `eval_reward` of greedy answers; with several sets, `eval_<name>_accuracy`."""
        datasets = self.eval_dataset if eval_dataset is None else eval_dataset
        sets = self._validation if datasets is self._first_eval_dataset else self._validation_sets(datasets)
        if not sets:
            raise UserError("There is nothing to evaluate on. Give an `eval_dataset`.")
        start = perf_counter()
        metrics: dict[str, float] = {}
        for name, (problems, rewards) in sets.items():
            found = summarise_predictions(self.answer(problems, rewards)) | self.rollout_log.take_logged()
            metrics |= {"_".join(filter(None, [metric_key_prefix, name, key])): value for key, value in found.items()}
        with evaluating(self.model):  # or TRL would log its pending training metrics with these
            self.log({**metrics, "seconds/validation": perf_counter() - start})
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def answer(self, problems: Sequence[Problem], rewards: RewardManager | None = None) -> list[Prediction]:
        """The policy's graded greedy answer to each problem. Every rank must call it."""
        grader, size = self.rewards.grader, self.args.per_device_eval_batch_size
        grader.check([problem for problem in problems if problem.reference.answer or not rewards])
        return predict_answers(self._backend(), self.chains, grader, problems, size, rewards)

    def sample(self, problems: Sequence[Problem], size: int) -> list[Group]:
        """`size` independent rollouts for this rank's share of the problems. Every rank must call it."""
        places = range(self.args.process_index, len(problems), self.args.world_size)
        with self._backend() as backend:
            policy = FrozenPolicy("policy", backend, self.chains, self.args.per_device_eval_batch_size)
            return policy.sample([problems[n] for n in places], size, [(self.args.seed, n) for n in places])

    def _validation_sets(self, datasets: Any) -> dict[str, tuple[list[Problem], RewardManager]]:
        named = {} if datasets is None else datasets if isinstance(datasets, Mapping) else {"": datasets}
        sets = {
            name: as_problems(rows, "eval_dataset", self._graded, True, self._environments)
            for name, rows in named.items()
        }
        return {name: (problems, validation_rewards(self.rewards, problems)) for name, problems in sets.items()}

    # The training loop's bookkeeping.

    def get_train_dataloader(self) -> DataLoader:
        """A tick for each micro-batch of an epoch. The problems themselves come from the collector's schedule."""
        args = self.args
        generations = ceil(len(self.collectors[-1].phase.problems) * args.num_generations / args.generation_batch_size)
        cycle = micro_batches_per_generation(args)
        whole = lcm(cycle, args.gradient_accumulation_steps)
        ticks: Any = range(ceil(generations * cycle / whole) * whole)
        return DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        progress = super()._init_training_state(*args, **kwargs)  # from the checkpoint, when resuming
        self._step = self.state.global_step * self.args.gradient_accumulation_steps
        self._buffered_inputs = None
        self.rollout_log.resume(self.state.log_history)
        self.collectors[-1].schedule.restore(self.state.stateful_callbacks.get(_SCHEDULE, {}))
        if self.state.global_step:
            self.rewards.restore(self.state.stateful_callbacks.get(_TRUST, {}))
        return progress

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.state.stateful_callbacks[_SCHEDULE] = self.collectors[-1].schedule.state()
        self.state.stateful_callbacks[_TRUST] = self.rewards.state()
        super()._save_checkpoint(model, trial)

    def _run_epoch(self, **progress: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # resumed at its last update, transformers would take another
            super()._run_epoch(**progress)

    def _attach_rewards(self) -> None:
        attached = {
            each.name: each.reward.attach(self.model, self.chains, self._reward_keywords)
            for each in self.rewards
            if isinstance(each.reward, UsesPolicy)
        }
        self.learners = {name: learner for name, learner in attached.items() if learner}
        for head in filter(None, (learner.head for learner in self.learners.values())):
            self.add_head(head)

    def _logprobs(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
        return self._get_per_token_logps_and_entropies(model, ids, mask, batch["completion_ids"].size(1))[0]

    def _pack(self, input_ids: Tensor, attention_mask: Tensor, width: int) -> PackedRows:
        """Tokens that cannot affect the gradient are left out. They stay in the loss's mask and normaliser."""
        wanted = attention_mask.bool().clone()
        if self._needed_tokens is not None:
            wanted[:, -width:] &= self._needed_tokens
        rows = list(zip(input_ids.cpu(), wanted.cpu(), strict=True))
        prompts = [ids[:-width][keep[:-width]].tolist() for ids, keep in rows]
        completions = [ids[-width:][keep[-width:]].tolist() for ids, keep in rows]
        return PackedRows(prompts, completions, width, input_ids.device)

    @property
    def _loss_reads_entropy(self) -> bool:
        return self._entropy_bonus_enabled or self.top_entropy_quantile < 1

    @property
    def _can_skip_tokens(self) -> bool:
        return not (self.beta or self._loss_reads_entropy or self.heads or self.use_vllm)

    @contextmanager
    def _backend(self) -> Iterator[Backend]:
        if not self.use_vllm:
            with self._whole_policy() as model, local_backend(model) as backend:
                yield backend
            return
        if self._server:  # no rank's rollouts may change weights halfway
            for collector in self.collectors:
                collector.wait()
            self.accelerator.wait_for_everyone()
        if self._last_loaded_step != self.state.global_step:
            with self.without_heads():  # vLLM has no place for their weights
                self.vllm_generation.sync_weights()
            self._last_loaded_step = self.state.global_step
        # A reward's head scores with the policy itself; and a vLLM that sleeps takes the weights again for each turn.
        has_scoring_head = any(learner.head for learner in self.learners.values())
        policy = self._whole_policy() if has_scoring_head else self.without_heads()
        with policy, vllm_backend(self.vllm_generation) as engine:
            yield engine

    @contextmanager
    def _whole_policy(self) -> Iterator[PreTrainedModel]:
        """With all its weights on this rank, so that using it needs no other."""
        checkpointing = self.args.activation_checkpointing_kwargs
        with (
            unwrap_model_for_generation(
                self.model_wrapped, self.accelerator, gradient_checkpointing_kwargs=checkpointing
            ) as model,
            self.accelerator.autocast(),
        ):
            yield model

    def _reward_keywords(self) -> dict[str, Any]:
        return {"trainer_state": self.state, "log_metric": self._log_metric, "log_extra": self._log_completion_extra}


def through_last_advantage(advantages: Tensor) -> Tensor:
    """(rows, tokens): true up to each row's last token with an advantage. What follows has no policy gradient."""
    return (advantages != 0).flip(1).cumsum(1).flip(1) > 0


def _never_called(**_: Any) -> None:
    raise AssertionError("rewards are scored by the collector")
