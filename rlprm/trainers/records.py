"""What is logged about rollouts: a plain record of each, and the series that summarise a batch of records."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from rlprm.credit.base import spread
from rlprm.credit.outcome import weighted_sum
from rlprm.rewards.panel import RewardPanel, ScoredGroup
from rlprm.trainers.batches import Row
from rlprm.types import Verdict

Record = dict[str, Any]


def group_records(panel: RewardPanel, scored: ScoredGroup, rows: Sequence[Row]) -> list[Record]:
    problem, flat = scored.group.problem, panel.is_flat(scored)
    records = []
    for row, scores, verdicts in zip(rows, scored.scores, scored.verdicts, strict=True):
        grade = panel.grader.grade(problem, row.rollout) if problem.reference.answer else None
        records.append(
            {
                "problem": problem.id,
                "question": problem.query.question,
                "gold": problem.reference.answer,
                "answer": grade and grade.answer,
                "correct": grade and grade.correct,
                "checker_timed_out": bool(grade and grade.timed_out),
                "truncated": row.rollout.truncated,
                "flat_group": flat,
                "prompt_tokens": len(row.prompt_ids),
                "tokens": len(row.rollout.ids),
                "entropy": row.rollout.entropy,
                "reward": weighted_sum(scores, panel.rollout_weights),
                "rewards": dict(zip(panel.names, [*scores, *map(_mean_score, verdicts)], strict=True)),
                "steps": _step_records(row, dict(zip(panel.names[len(scores) :], verdicts, strict=True))),
            }
        )
    return records


def attach_columns(records: Sequence[Record], columns: Mapping[str, Sequence[Any]]) -> None:
    """Add what reward functions gave to TRL's `log_extra`. After resampling it no longer lines up, and is left out."""
    for column, values in columns.items():
        if len(values) == len(records):
            for record, value in zip(records, values, strict=True):
                record.setdefault("extra", {})[column] = value


def summarise(records: Sequence[Record]) -> dict[str, float]:
    """Named as in TRL where the meaning is the same."""
    lengths = [record["tokens"] for record in records]
    series = {
        "steps_per_answer": fmean(len(record["steps"]) for record in records),
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(record["truncated"] for record in records),
        "entropy": sum(record["entropy"] for record in records) / sum(lengths),
        "flat_groups": fmean(record["flat_group"] for record in records),
        "unscored_rollouts": fmean(None in record["rewards"].values() for record in records),
        "checker_timeouts": sum(record["checker_timed_out"] for record in records),
    }
    if graded := [record for record in records if record["correct"] is not None]:
        series["accuracy"] = fmean(record["correct"] for record in graded)
        series["parsable"] = fmean(record["answer"] is not None for record in graded)
    if totals := [record["reward"] for record in records if record["reward"] is not None]:
        series |= {"reward": fmean(totals), "reward_std": spread(totals)}
    for name in records[0]["rewards"]:
        if scores := [record["rewards"][name] for record in records if record["rewards"][name] is not None]:
            series |= {f"rewards/{name}/mean": fmean(scores), f"rewards/{name}/std": spread(scores)}
    return series


def _mean_score(verdict: Verdict | None) -> float | None:
    scores = [score for score in verdict.scores if score is not None] if verdict else []
    return fmean(scores) if scores else None


def _step_records(row: Row, verdicts: dict[str, Verdict | None]) -> list[Record]:
    steps: list[Record] = [
        {"text": step.text, "role": step.role, "advantage": advantage, "scores": {}, "evidence": {}}
        for step, advantage in zip(row.rollout.steps, row.advantages, strict=True)
    ]
    for name, verdict in verdicts.items():
        if verdict is not None:
            for index, score in zip(row.rollout.scorable, verdict.scores, strict=True):
                steps[index]["scores"][name] = score
            for index, passages in zip(row.rollout.scorable, verdict.evidence, strict=False):
                steps[index]["evidence"][name] = [asdict(passage) for passage in passages]
    return steps
