"""GRPO with step-level credit.

The batching is ours and the loss is TRL's: groups stay whole and in order, so that their prompt is computed once.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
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
from rlprm.experience.batches import (
    MicroBatch,
    Row,
    advantages_by_token,
    collate,
    loss_mask,
    split_rows,
    through_last_advantage,
    whole_sequences,
)
from rlprm.experience.generation import Collector, Round, make_collectors
from rlprm.experience.records import round_records
from rlprm.models.attention import enable_sharing, obstacle_to_sharing
from rlprm.models.cpu import fast_training
from rlprm.models.loading import head_dtype, match_reference_adapter
from rlprm.models.logprobs import PackedRows, packed_logprobs
from rlprm.models.patching import evaluating
from rlprm.models.step_head import StepHead, backbone_of
from rlprm.rewards.base import StepReward
from rlprm.rewards.functions import FunctionReward
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rewards.panel import AnyReward, RewardPanel, Term
from rlprm.rewards.process import ProcessReward
from rlprm.rewards.sprm import SprmReward
from rlprm.rollout.backend import Backend, local_backend
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import SYSTEM_PROMPT, Prompter
from rlprm.rollout.sampling import Sampling
from rlprm.rollout.steps import StepSettings
from rlprm.rollout.toolbox import ToolSettings
from rlprm.rollout.trees import TreeSettings
from rlprm.rollout.vllm import vllm_backend
from rlprm.runs.ranks import suit_deepspeed_to_device
from rlprm.scorers.sprm import SelfPRM
from rlprm.tools.base import AnyTool, as_tools
from rlprm.trainers.callbacks.drift import DriftAlarms
from rlprm.trainers.callbacks.idle import SkipIdleUpdates
from rlprm.trainers.callbacks.stalls import WatchForStalls
from rlprm.trainers.ppo_config import PPOConfig
from rlprm.trainers.rl.arguments import micro_batches_per_generation
from rlprm.trainers.rl.checkpoints import CheckpointingTrainer, Head
from rlprm.trainers.rl.combinations import check_combination, check_problems
from rlprm.trainers.rl.datasets import Rows, as_problems
from rlprm.trainers.rl.evaluation import Prediction, predict_answers, shares
from rlprm.trainers.rl.series import RolloutLog
from rlprm.trainers.rl.sprm import sprm_loss, with_targets
from rlprm.trainers.rl.upkeep import Upkeep
from rlprm.types import Problem

logger = logging.getLogger(__name__)

_SCHEDULE = "Schedule"
"""Its key among the states that a checkpoint keeps in trainer_state.json."""


class GRPOTrainer(CheckpointingTrainer):
    """TRL's `GRPOTrainer`, where `reward_funcs` may also hold `Reward`, `StepReward` and `CallReward` objects.

    Datasets hold `Problem`s, rows with `question` and `answer`, or rows with TRL's `prompt`.

    Args:
        steps: how completions are cut into steps.
        system_prompt: put before problems that have no `prompt` column.
        tools: functions that the policy may call, declared as in TRL; `rlprm.calculator` and `rlprm.Search()` are two.
        tool_settings: the format of calls, and limits on them.
        tree: sample each group as trees, and not as independent chains.
        resample_flat: how many times a group that no reward tells apart is replaced by one for another problem.
        rest_problems: a problem whose group is all right or all wrong, with no other signal, sits out some passes.
        stop_when_stalled: end training once nearly all groups have no signal, and say why in `stalled`.
        share_prefixes: compute each group's prompt once. A model that cannot do so exactly falls back, with a warning.
        **options: `processing_class`, `callbacks`, `optimizers`, `peft_config`, `quantization_config`, as in TRL.
    """

    config_class: type[trl.GRPOConfig] = trl.GRPOConfig
    _always_credits_tokens = False
    _last_loaded_step: int

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: AnyReward | Sequence[AnyReward],
        args: trl.GRPOConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | Mapping[str, Rows] | None = None,
        *,
        steps: StepSettings | None = None,
        system_prompt: str | None = SYSTEM_PROMPT,
        tools: Sequence[AnyTool] | None = None,
        tool_settings: ToolSettings | None = None,
        tree: TreeSettings | None = None,
        resample_flat: int = 0,
        rest_problems: bool = True,
        stop_when_stalled: bool = True,
        share_prefixes: bool = True,
        **options: Any,
    ) -> None:
        for name in ("rollout_func", "environment_factory", "reward_processing_classes"):
            if options.get(name) is not None:
                raise UserError(f"rlprm.{type(self).__name__} does not support `{name}`. Remove it.")
        args = args or self.config_class(use_cpu=not torch.cuda.is_available(), bf16=torch.cuda.is_available())
        if isinstance(args, PPOConfig) != (self.config_class is PPOConfig):
            raise UserError(f"{type(self).__name__} takes a {self.config_class.__name__}, not a {type(args).__name__}.")
        panel = RewardPanel(reward_funcs if isinstance(reward_funcs, Sequence) else [reward_funcs], args.reward_weights)
        named_tools = list(as_tools(tools or ()).values())
        check_combination(args, panel, named_tools, tree, resample_flat)
        graded = any(isinstance(term.reward, OutcomeReward | SprmReward) for term in panel.terms)
        self.problems = as_problems(train_dataset, "train_dataset", graded)
        check_problems(self.problems, panel, named_tools)
        validation = [p for rows in _named(eval_dataset).values() for p in as_problems(rows, "eval_dataset")]
        panel.grader.check(validation)

        suit_deepspeed_to_device(args)
        # TRL reads only the first prompt's form and the number of reward functions, and calls none of them.
        first = self.problems[0].columns.get("prompt", self.problems[0].query.question)
        placeholders = [_never_called] * len(panel.terms)
        super().__init__(model, placeholders, args, Dataset.from_dict({"prompt": [first]}), eval_dataset, **options)

        if not any(weight.requires_grad for weight in self.model.parameters()):  # before a head can hide it
            raise UserError(
                "Every weight of the policy is frozen, so training would not change it. Load an adapter with "
                "`PeftModel.from_pretrained(model, folder, is_trainable=True)`, or give a `peft_config`."
            )
        if self.use_vllm:
            set_seed(args.seed, device_specific=True)  # colocated, it has reseeded this process
        prompter = Prompter(self._tokenizer, system_prompt, self.chat_template_kwargs, named_tools, tool_settings)
        prompter.check_lengths([*self.problems, *validation], self.model.config, args.max_completion_length)
        end_tokens = tuple(dict.fromkeys([*self.eos_token_ids, prompter.end_token]))
        sampling = Sampling(
            args.max_completion_length, end_tokens, args.temperature, args.top_p, args.top_k, args.min_p
        )
        self.chains = Chains(prompter, sampling, steps or StepSettings(), args.num_generations)
        self.panel = panel
        rest_problems = rest_problems and not isinstance(args, PPOConfig)  # a critic learns from equal rewards too
        self.collectors = make_collectors(self.problems, self.chains, panel, args, tree, resample_flat, rest_problems)
        self.rollout_log = RolloutLog(self, [term.name for term in panel.terms], has_tools=bool(named_tools))
        self._backbone = backbone_of(self.model)
        self._sprm: Term | None = None
        for term in panel.terms:
            self._equip(term)
        self.add_callback(DriftAlarms([term.name for term in panel.terms if isinstance(term.reward, StepReward)]))
        others = [term.name for term in panel.terms if not isinstance(term.reward, OutcomeReward)]
        self._stalls = WatchForStalls(others, stop_when_stalled, validates=bool(validation))
        self._idle_updates = SkipIdleUpdates()
        self.add_callback(self._stalls)
        self.add_callback(self._idle_updates)
        match_reference_adapter(self.model)
        self.shares_prefixes = share_prefixes and self._can_share(self.model, "the policy")
        for sharer in filter(None, [self.model, self.ref_model]) if self.shares_prefixes else ():
            enable_sharing(self.accelerator.unwrap_model(sharer))
        self._needed_tokens: Tensor | None = None

    @property
    def stalled(self) -> str | None:
        """Why training ended early for want of signal, with the remedy; or None."""
        return self._stalls.reason

    def _equip(self, term: Term) -> None:
        """Gives a reward what only the trainer has."""
        if isinstance(reward := term.reward, FunctionReward):
            reward.attach(self._tokenizer, self._reward_keywords)
        elif isinstance(reward, ProcessReward) and reward.upkeep:
            self.upkeep += (Upkeep(term.name, reward),)
        elif isinstance(reward, SprmReward):
            width = self.model.config.get_text_config().hidden_size
            head = StepHead(width, reward.settings.dropout, reward.settings.backbone_share).to(head_dtype(self.model))
            reward.scorer, self._sprm = SelfPRM(self.model, head, self.chains.prompter, self.chains.steps), term
            self.add_head(Head("sprm", head, reward.settings.learning_rate, reward.scorer.metadata()))

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Greedy accuracy, logged as `eval_accuracy`, or `eval_<name>_accuracy` for each of several sets."""
        datasets = _named(self.eval_dataset if eval_dataset is None else eval_dataset)
        if not datasets:
            raise UserError("There is nothing to evaluate on. Give an `eval_dataset`.")
        start = perf_counter()
        metrics: dict[str, float] = {}
        for name, rows in datasets.items():
            prefix = "_".join(filter(None, [metric_key_prefix, name]))
            predictions = self.answer(as_problems(rows, "eval_dataset"))
            metrics |= {f"{prefix}_{key}": value for key, value in shares(predictions).items()}
        with evaluating(self.model):  # or TRL would log its pending training series with these
            self.log({**metrics, "seconds/validation": perf_counter() - start})
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def answer(self, problems: Sequence[Problem]) -> list[Prediction]:
        """The policy's graded greedy answer to each problem. Every rank must call it."""
        grader = self.panel.grader
        grader.check(problems)
        return predict_answers(self._backend(), self.chains, grader, problems, self.args.per_device_eval_batch_size)

    def get_train_dataloader(self) -> DataLoader:
        """A tick for each micro-batch of an epoch. The problems themselves come from the collector's schedule."""
        args = self.args
        generations = ceil(len(self.collectors[-1].problems) * args.num_generations / args.generation_batch_size)
        cycle = micro_batches_per_generation(args)
        whole = lcm(cycle, args.gradient_accumulation_steps)
        ticks: Any = range(ceil(generations * cycle / whole) * whole)
        return DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        progress = super()._init_training_state(*args, **kwargs)  # from the checkpoint, when resuming
        self._step = self.state.global_step * self.args.gradient_accumulation_steps
        self._buffered_inputs: list[MicroBatch] | None = None
        self.rollout_log.resume(self.state.log_history)
        self.collectors[-1].schedule.restore(self.state.stateful_callbacks.get(_SCHEDULE, {}))
        return progress

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self.state.stateful_callbacks[_SCHEDULE] = self.collectors[-1].schedule.state()
        super()._save_checkpoint(model, trial)

    def _run_epoch(self, **progress: Any) -> None:
        if self.state.global_step < self.state.max_steps:  # resumed at its last update, transformers would take another
            super()._run_epoch(**progress)

    def _prepare_inputs(self, _tick: Any) -> MicroBatch:
        args = self.args
        generation, place = divmod(self._step, micro_batches_per_generation(args))
        if place == 0 or self._buffered_inputs is None:
            self._buffered_inputs = self._generate_and_score_completions(generation)
        return self._buffered_inputs[place % args.steps_per_generation]

    def _generate_and_score_completions(self, generation: int) -> list[MicroBatch]:
        collector = next(each for each in self.collectors if each.until is None or generation < each.until)
        start = perf_counter()
        with self._backend() as backend:
            sampled = collector.collect(backend, generation)
        seconds = perf_counter() - start
        if collector.rests:
            collector.rest_settled(sampled)
            self.rollout_log.note({"resting_problems": collector.schedule.resting})
        rows = self._rows(collector, sampled)
        if self._sprm and all(self._sprm.name in scored.results for scored in sampled.groups.values()):
            rows = with_targets(rows, sampled, self._sprm.name, self._sprm.reward.settings.balance)
        for upkeep in self.upkeep:
            upkeep.observe(sampled, generation)
        batches = self._micro_batches(rows)
        advantages = (row for batch in batches for row in advantages_by_token(batch)[: batch["real_rows"]].tolist())
        self.rollout_log.add(sampled, list(round_records(sampled, advantages)), seconds)
        return batches

    def _rows(self, collector: Collector, sampled: Round) -> list[list[Row]]:
        return sampled.advantage_rows(self.args, drop_flat=collector.min_spread > 0)

    def _micro_batches(self, rows: list[list[Row]]) -> list[MicroBatch]:
        parts = split_rows(rows, self.args.num_generations, self.args.per_device_train_batch_size)
        batches = [self._micro_batch(part) for part in parts]
        tokens = self.accelerator.reduce(sum(loss_mask(batch).sum() for batch in batches), "sum")
        return [{**batch, "num_items_in_batch": tokens} for batch in batches]

    def _micro_batch(self, rows: Sequence[Row]) -> MicroBatch:
        args = self.args
        by_token = self.panel.credits_tokens or self._always_credits_tokens
        size, pad_id = args.per_device_train_batch_size, self._tokenizer.pad_token_id
        batch = collate(rows, size, pad_id, args.mask_truncated_completions, by_token)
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

    def training_step(self, model: nn.Module, tick: Any, num_items_in_batch: Any = None) -> Tensor:
        # Entered only once the rollouts are ready, since the mode slows the many small operations of sampling.
        with ExitStack() as self._update_modes:
            return super().training_step(model, tick, num_items_in_batch)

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
        signals += (batch.get("sprm_weights", 0) * batch["completion_mask"]).count_nonzero()
        return bool(self.accelerator.reduce(signals, "sum"))

    def _compute_loss(self, model: nn.Module, inputs: MicroBatch) -> Tensor:
        if self._sprm is None:
            return super()._compute_loss(model, inputs)
        with self._sprm.reward.scorer.head.watching(self._backbone) as seen:
            policy_loss = super()._compute_loss(model, inputs)
        # Its weights sum to 1 over a round, and gradients are averaged over ranks.
        passes = self.args.world_size * self.args.steps_per_generation
        head_loss = passes * sprm_loss(self._before_each_token(inputs, *seen), inputs)
        self.rollout_log.note({"sprm/loss": self.accelerator.reduce(head_loss.detach(), "mean").item()})
        return policy_loss + head_loss / self.current_gradient_accumulation_steps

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

    def _logprobs(self, model: nn.Module, batch: MicroBatch) -> Tensor:
        return self._get_per_token_logps_and_entropies(model, *whole_sequences(batch))[0]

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

    @staticmethod
    def _can_share(model: PreTrainedModel, role: str) -> bool:
        if obstacle := obstacle_to_sharing(model):
            logger.warning("Each rollout will compute its own copy of the prompt, for %s: %s.", role, obstacle)
        return obstacle is None

    @contextmanager
    def _backend(self) -> Iterator[Backend]:
        if not self.use_vllm:
            with self._whole_policy() as model, local_backend(model) as backend:
                yield backend
            return
        if self._last_loaded_step != self.state.global_step:
            with self.without_heads():  # vLLM has no place for their weights
                self.vllm_generation.sync_weights()
            self._last_loaded_step = self.state.global_step
        # SPRM scores with the policy itself; and a vLLM that sleeps takes the weights again for each turn.
        with self._whole_policy() if self._sprm else self.without_heads(), vllm_backend(self.vllm_generation) as engine:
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


def _named(datasets: Any) -> Mapping[str, Any]:
    return {} if datasets is None else datasets if isinstance(datasets, Mapping) else {"": datasets}


def _never_called(**_: Any) -> None:
    raise AssertionError("rewards are scored by the collector")
