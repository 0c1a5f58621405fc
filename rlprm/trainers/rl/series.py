"""Feeding each round's records to the series, table and callbacks that TRL's trainer logs through."""

from collections import Counter
from collections.abc import Sequence
from math import nan
from statistics import fmean
from typing import Any

import trl
from accelerate.utils import gather_object

from rlprm.experience.generation import Round
from rlprm.experience.records import Record, attach_columns, summarise, summarise_calls

_TOKEN_COUNTS = ("prompt_tokens", "sampled_tokens", "scorer_tokens")


class RolloutLog:
    def __init__(self, trainer: trl.GRPOTrainer, reward_names: Sequence[str], has_tools: bool) -> None:
        self._trainer, self._reward_names, self._has_tools = trainer, reward_names, has_tools
        self.resume([])

    def resume(self, history: list[dict[str, Any]]) -> None:
        self.token_counts = Counter({n: max((row.get(n, 0) for row in history), default=0) for n in _TOKEN_COUNTS})

    def add(self, sampled: Round, own: list[Record], seconds: float) -> None:
        """Gathers every rank's records, so that each series describes the whole batch."""
        trainer = self._trainer
        attach_columns(own, trainer._pending_extra_logs)
        ranks = gather_object([(own, sampled.costs, dict(trainer._pending_metrics))])
        trainer._pending_extra_logs.clear()
        trainer._pending_metrics.clear()
        records = [record for rank_records, _, _ in ranks for record in rank_records]
        costs = sum((rank_costs for _, rank_costs, _ in ranks), Counter[str]())
        self.token_counts.update({name: costs[name] for name in _TOKEN_COUNTS})

        summary = summarise(records) | (summarise_calls(records) if self._has_tools else {})
        summary["sampled_entropy"] = summary.pop("entropy")
        summary["resampled_groups"] = costs["resampled_groups"]
        summary["seconds/scoring"] = sampled.seconds["scoring"]
        summary["seconds/sampling"] = seconds - sampled.seconds["scoring"]
        self.note(summary)
        for _, _, logged in ranks:
            for name, values in logged.items():
                trainer._metrics["train"][name] += values

        if trainer.log_completions:
            self._fill_completions_table(records)
        for callback in trainer.callback_handler.callbacks:
            if hasattr(callback, "on_rollouts"):
                callback.on_rollouts(trainer.args, trainer.state, records)

    def note(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._trainer._metrics["train"][name].append(value)

    def finish_row(self, logs: dict[str, float]) -> None:
        """Before TRL averages its pending series into `logs`."""
        series = self._trainer._metrics["train"]
        if self._trainer.model.training and series["step_time"]:
            # The loss sees only the tokens that need a gradient; the sampler has seen them all.
            series["entropy"] = series.pop("sampled_entropy", [])
            collecting = sum(series["seconds/sampling"]) + sum(series["seconds/scoring"])
            series["seconds/update"] = [(sum(series["step_time"]) - collecting) / len(series["step_time"])]
            logs |= {**self.token_counts, "num_tokens": self.token_counts.total() - self.token_counts["scorer_tokens"]}
        for name in [name for name, values in series.items() if not values]:
            del series[name]

    def _fill_completions_table(self, records: Sequence[Record]) -> None:
        table = self._trainer._logs
        for record in records:
            table["prompt"].append(record["question"])
            table["completion"].append("".join(step["text"] for step in record["steps"]))
            table["advantages"].append(fmean(step["advantage"] for step in record["steps"]))
            for name in self._reward_names:
                table["rewards"][name].append(nan if (score := record["rewards"].get(name)) is None else score)
