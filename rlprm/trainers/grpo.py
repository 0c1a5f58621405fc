"""GRPO with step-level credit. Every override of a private TRL method is in this module.

The batching is ours and the loss is TRL's: groups stay whole and in order, so that their prompt is computed once.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil, lcm, nan
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel
from trl.models.utils import disable_gradient_checkpointing, unwrap_model_for_generation
from trl.trainer.utils import use_adapter

from rlprm.errors import UserError
from rlprm.models.attention import enable_sharing, obstacle_to_sharing
from rlprm.models.cpu import fast_products
from rlprm.models.loading import match_reference_adapter
from rlprm.models.logprobs import packed_logprobs
from rlprm.models.patching import evaluating
from rlprm.rewards.functions import FunctionReward
from rlprm.rewards.panel import AnyReward, RewardPanel
from rlprm.rollout.backend import Backend, local_backend
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import SYSTEM_PROMPT, Prompter
from rlprm.rollout.sampling import Sampling
from rlprm.rollout.steps import StepSettings
from rlprm.trainers.arguments import check_arguments, micro_batches_per_generation
from rlprm.trainers.batches import Row, collate, through_last_advantage
from rlprm.trainers.datasets import Rows, as_problems
from rlprm.trainers.evaluation import Prediction, predict_answers, shares
from rlprm.trainers.experience import Collector
from rlprm.trainers.records import Record, attach_columns, summarise
from rlprm.types import Problem

logger = logging.getLogger(__name__)

MicroBatch = dict[str, Tensor]
_TOKEN_COUNTS = ("prompt_tokens", "sampled_tokens")


class GRPOTrainer(trl.GRPOTrainer):
    """TRL's `GRPOTrainer`, where `reward_funcs` may also hold `Reward` and `StepReward` objects.

    Datasets hold `Problem`s, rows with `question` and `answer`, or rows with TRL's `prompt`.

    Args:
        steps: how completions are cut into steps.
        system_prompt: put before problems that have no `prompt` column.
        resample_flat: how many times a group that no reward tells apart is replaced by one for another problem.
        share_prefixes: compute each group's prompt once. A model that cannot do so exactly falls back, with a warning.
        **options: `processing_class`, `callbacks`, `optimizers`, `peft_config`, `quantization_config`, as in TRL.
    """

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
        resample_flat: int = 0,
        share_prefixes: bool = True,
        **options: Any,
    ) -> None:
        for name in ("tools", "rollout_func", "environment_factory", "reward_processing_classes"):
            if options.get(name) is not None:
                raise UserError(f"rlprm.GRPOTrainer does not support `{name}`. Remove it.")
        args = args or trl.GRPOConfig(use_cpu=not torch.cuda.is_available(), bf16=torch.cuda.is_available())
        panel = RewardPanel(reward_funcs if isinstance(reward_funcs, Sequence) else [reward_funcs], args.reward_weights)
        check_arguments(args, has_step_rewards=bool(panel.step_rewards))
        self.problems = as_problems(train_dataset, "train_dataset")
        panel.check(self.problems)
        validation = [p for rows in _named(eval_dataset).values() for p in as_problems(rows, "eval_dataset")]
        panel.grader.check(validation)

        # TRL reads only the first prompt's form and the number of reward functions, and calls none of them.
        first = self.problems[0].columns.get("prompt", self.problems[0].query.question)
        placeholders = [_never_called] * len(panel.names)
        super().__init__(model, placeholders, args, Dataset.from_dict({"prompt": [first]}), eval_dataset, **options)

        prompter = Prompter(self._tokenizer, system_prompt, self.chat_template_kwargs)
        prompter.check_lengths([*self.problems, *validation], self.model.config, args.max_completion_length)
        end_tokens = tuple(dict.fromkeys([*self.eos_token_ids, prompter.end_token]))
        sampling = Sampling(
            args.max_completion_length, end_tokens, args.temperature, args.top_p, args.top_k, args.min_p
        )
        chains = Chains(prompter, sampling, steps or StepSettings(), args.num_generations)
        self.collector = Collector(self.problems, chains, panel, args, resample_flat)
        for reward in panel.rollout_rewards:
            if isinstance(reward, FunctionReward):
                reward.attach(self._tokenizer, self._reward_keywords)
        match_reference_adapter(self.model)
        self.shares_prefixes = share_prefixes and self._start_sharing()
        self._needed_tokens: Tensor | None = None
        self.token_counts = _tokens_so_far([])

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
        chains, grader = self.collector.chains, self.collector.panel.grader
        grader.check(problems)
        with self._backend() as backend:
            return predict_answers(backend, chains, grader, problems, self.args.per_device_eval_batch_size)

    def get_train_dataloader(self) -> DataLoader:
        """A tick for each micro-batch of an epoch. The problems themselves come from the collector's schedule."""
        args = self.args
        generations = ceil(len(self.problems) * args.num_generations / args.generation_batch_size)
        cycle = micro_batches_per_generation(args)
        whole = lcm(cycle, args.gradient_accumulation_steps)
        ticks: Any = range(ceil(generations * cycle / whole) * whole)
        return DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        progress = super()._init_training_state(*args, **kwargs)  # from the checkpoint, when resuming
        self._step = self.state.global_step * self.args.gradient_accumulation_steps
        self._buffered_inputs: list[MicroBatch] | None = None
        self.token_counts = _tokens_so_far(self.state.log_history)
        return progress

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
        start = perf_counter()
        with self._backend() as backend:
            groups = self.collector.collect(backend, generation)
        seconds = perf_counter() - start
        rows, records = self.collector.assign_credit(groups)
        self._log_rollouts(records, seconds)

        size = self.args.per_device_train_batch_size
        batches = [self._micro_batch(rows[first : first + size]) for first in range(0, len(rows), size)]
        tokens = self.accelerator.reduce(sum(batch["completion_mask"].sum() for batch in batches), "sum")
        return [{**batch, "num_items_in_batch": tokens} for batch in batches]

    def _micro_batch(self, rows: Sequence[Row]) -> MicroBatch:
        args = self.args
        by_token = bool(self.collector.panel.step_rewards)
        batch = collate(rows, self._tokenizer.pad_token_id, args.mask_truncated_completions, by_token)
        batch = {name: tensor.to(self.accelerator.device) for name, tensor in batch.items()}

        def logprobs(model: nn.Module) -> Tensor:
            ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
            mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
            return self._get_per_token_logps_and_entropies(model, ids, mask, batch["completion_ids"].size(1))[0]

        with torch.no_grad(), disable_gradient_checkpointing(self.model, args.activation_checkpointing_kwargs):
            if args.gradient_accumulation_steps % micro_batches_per_generation(args):  # used after the policy moves
                batch["old_per_token_logps"] = logprobs(self.model)
            if self.beta and self.ref_model is not None:
                batch["ref_per_token_logps"] = logprobs(self.ref_model)
            elif self.beta:
                policy = self.accelerator.unwrap_model(self.model)
                with use_adapter(policy, "ref" if "ref" in policy.peft_config else None):
                    batch["ref_per_token_logps"] = logprobs(self.model)
        return batch

    def training_step(self, model: nn.Module, tick: Any, num_items_in_batch: Any = None) -> Tensor:
        # Entered only once the rollouts are ready, since the mode slows the many small operations of sampling.
        with ExitStack() as self._update_modes:
            return super().training_step(model, tick, num_items_in_batch)

    def compute_loss(self, model: nn.Module, inputs: MicroBatch, *args: Any, **kwargs: Any) -> Tensor:
        self._update_modes.enter_context(fast_products(self.accelerator.device, self.args.bf16))
        if not (self.beta or self._loss_reads_entropy):
            self._needed_tokens = through_last_advantage(inputs["advantages"], inputs["completion_ids"].size(1))
        try:
            return super().compute_loss(model, inputs, *args, **kwargs)
        finally:
            self._needed_tokens = None

    def _get_per_token_logps_and_entropies(
        self, model: nn.Module, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, **options: Any
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        if not self.shares_prefixes:
            return super()._get_per_token_logps_and_entropies(
                model, input_ids, attention_mask, logits_to_keep, **options
            )
        # Tokens that cannot affect the gradient are not computed. They stay in the loss's mask and normaliser.
        wanted = attention_mask.bool().clone()
        if self._needed_tokens is not None:
            wanted[:, -logits_to_keep:] &= self._needed_tokens
        rows = list(zip(input_ids.cpu(), wanted.cpu(), strict=True))
        with self.accelerator.autocast():
            logprobs, entropies = packed_logprobs(
                model,
                [ids[:-logits_to_keep][keep[:-logits_to_keep]].tolist() for ids, keep in rows],
                [ids[-logits_to_keep:][keep[-logits_to_keep:]].tolist() for ids, keep in rows],
                width=logits_to_keep,
                temperature=self.temperature,
                entropy=self._loss_reads_entropy,
                autocast_head=not self.args.cast_lm_head_to_fp32,
            )
        return logprobs, entropies, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        series = self._metrics["train"]
        if self.model.training and series["step_time"]:
            # The loss sees only the tokens that need a gradient; the sampler has seen them all.
            series["entropy"] = series.pop("sampled_entropy", [])
            collecting = sum(series["seconds/sampling"]) + sum(series["seconds/scoring"])
            series["seconds/update"] = [(sum(series["step_time"]) - collecting) / len(series["step_time"])]
            logs |= {**self.token_counts, "num_tokens": self.token_counts.total()}
        for name in [name for name, values in series.items() if not values]:
            del series[name]
        super().log(logs, start_time)

    @property
    def _loss_reads_entropy(self) -> bool:
        return self._entropy_bonus_enabled or self.top_entropy_quantile < 1

    def _start_sharing(self) -> bool:
        if obstacle := obstacle_to_sharing(self.model):
            logger.warning("Each rollout will compute its own copy of the prompt, because %s.", obstacle)
            return False
        for model in filter(None, [self.model, self.ref_model]):
            enable_sharing(self.accelerator.unwrap_model(model))
        return True

    @contextmanager
    def _backend(self) -> Iterator[Backend]:
        checkpointing = self.args.activation_checkpointing_kwargs
        with (
            unwrap_model_for_generation(
                self.model_wrapped, self.accelerator, gradient_checkpointing_kwargs=checkpointing
            ) as model,
            self.accelerator.autocast(),
            local_backend(model) as backend,
        ):
            yield backend

    def _reward_keywords(self) -> dict[str, Any]:
        return {"trainer_state": self.state, "log_metric": self._log_metric, "log_extra": self._log_completion_extra}

    def _log_rollouts(self, own: list[Record], seconds: float) -> None:
        """Gathers every rank's records, so that each series describes the whole batch."""
        attach_columns(own, self._pending_extra_logs)
        ranks = gather_object([(own, self.collector.costs, dict(self._pending_metrics))])
        self._pending_extra_logs.clear()
        self._pending_metrics.clear()
        records = [record for rank_records, _, _ in ranks for record in rank_records]
        costs: Counter[str] = sum((rank_costs for _, rank_costs, _ in ranks), Counter())

        summary = summarise(records)
        summary["sampled_entropy"] = summary.pop("entropy")
        summary["resampled_groups"] = costs["resampled_groups"]
        summary["seconds/scoring"] = self.collector.seconds["scoring"]
        summary["seconds/sampling"] = seconds - summary["seconds/scoring"]
        for name, value in summary.items():
            self._metrics["train"][name].append(value)
        for _, _, logged in ranks:
            for name, values in logged.items():
                self._metrics["train"][name] += values
        self.token_counts.update({name: costs[name] for name in _TOKEN_COUNTS})

        if self.log_completions:
            self._fill_completions_table(records)
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "on_rollouts"):
                callback.on_rollouts(self.args, self.state, records)

    def _fill_completions_table(self, records: Sequence[Record]) -> None:
        for record in records:
            self._logs["prompt"].append(record["question"])
            self._logs["completion"].append("".join(step["text"] for step in record["steps"]))
            self._logs["advantages"].append(fmean(step["advantage"] for step in record["steps"]))
            for name, score in record["rewards"].items():
                self._logs["rewards"][name].append(nan if score is None else score)


def _tokens_so_far(history: list[dict[str, Any]]) -> Counter[str]:
    return Counter({name: max((row.get(name, 0) for row in history), default=0) for name in _TOKEN_COUNTS})


def _named(datasets: Any) -> Mapping[str, Any]:
    return {} if datasets is None else datasets if isinstance(datasets, Mapping) else {"": datasets}


def _never_called(**_: Any) -> None:
    raise AssertionError("rewards are scored by the collector")
