"""Feeding each generation batch's records to the metrics, table and callbacks that TRL's trainer logs through."""

from collections import Counter
from collections.abc import Sequence
from math import nan
from operator import itemgetter
from statistics import fmean
from typing import Any

import trl
from accelerate.utils import gather_object
from more_itertools import map_reduce

from rlprm.experience.generation import GenerationBatch
from rlprm.experience.records import Record, summarise, summarise_calls

_TOKEN_COUNTS = ("prompt_tokens", "sampled_tokens", "scorer_tokens")


class RolloutLog:
    def __init__(self, trainer: trl.GRPOTrainer, reward_names: Sequence[str], has_tools: bool) -> None:
        self._trainer, self._reward_names, self._has_tools = trainer, reward_names, has_tools
        self.resume([])

    def resume(self, history: list[dict[str, Any]]) -> None:
        self.token_counts = Counter({n: max((row.get(n, 0) for row in history), default=0) for n in _TOKEN_COUNTS})

    def add(self, batch: GenerationBatch, own: list[Record], seconds: float) -> None:
        """Gathers every rank's records, so that each metric describes the whole batch."""
        trainer = self._trainer
        for column, values in trainer._pending_extra_logs.items():  # from TRL's `log_extra`
            if len(values) == len(own):  # after resampling, it no longer lines up
                for record, value in zip(own, values, strict=True):
                    record.setdefault("extra", {})[column] = value
        ranks = gather_object([(own, batch.costs)])
        records = [record for rank_records, _ in ranks for record in rank_records]
        costs = sum((rank_costs for _, rank_costs in ranks), Counter[str]())
        self.token_counts.update({name: costs[name] for name in _TOKEN_COUNTS})

        summary = summarise(records) | (summarise_calls(records) if self._has_tools else {})
        summary["sampled_entropy"] = summary.pop("entropy")
        summary["resampled_groups"] = costs["resampled_groups"]
        summary["seconds/scoring"] = batch.scoring_seconds
        summary["seconds/sampling"] = seconds - batch.scoring_seconds
        self.note(summary | self.take_logged())

        if trainer.log_completions:
            self._fill_completions_table(records)
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, "on_rollouts"):
                callback.on_rollouts(trainer.args, trainer.state, records)

    def take_logged(self) -> dict[str, float]:
        """The mean over all ranks of what reward functions have given to TRL's `log_metric`."""
        trainer = self._trainer
        logged = gather_object([(name, value) for name, own in trainer._pending_metrics.items() for value in own])
        trainer._pending_extra_logs.clear()
        trainer._pending_metrics.clear()
        return dict(map_reduce(logged, itemgetter(0), itemgetter(1), fmean))

    def note(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._trainer._metrics["train"][name].append(value)

    def finish_row(self, logs: dict[str, float]) -> None:
        """Before TRL averages its pending metrics into `logs`."""
        pending = self._trainer._metrics["train"]
        if self._trainer.model.training and pending["step_time"]:
            # The loss sees only the tokens that need a gradient; the sampler has seen them all.
            pending["entropy"] = pending.pop("sampled_entropy", [])
            collecting = sum(pending["seconds/sampling"]) + sum(pending["seconds/scoring"])
            pending["seconds/update"] = [(sum(pending["step_time"]) - collecting) / len(pending["step_time"])]
            logs |= {**self.token_counts, "num_tokens": self.token_counts.total() - self.token_counts["scorer_tokens"]}
        for name in [name for name, values in pending.items() if not values]:
            del pending[name]

    def _fill_completions_table(self, records: Sequence[Record]) -> None:
        table = self._trainer._logs
        for record in records:
            table["prompt"].append(record["question"])
            table["completion"].append("".join(step["text"] for step in record["steps"]))
            table["advantages"].append(fmean(step["advantage"] for step in record["steps"]))
            for name in self._reward_names:
                table["rewards"][name].append(nan if (score := record["rewards"].get(name)) is None else score)
