"""What is logged about rollouts: a plain record of each, and the metrics that summarise a batch of records."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from operator import itemgetter
from statistics import fmean
from typing import Any, get_args

from more_itertools import map_reduce

from rlprm.credit.base import std
from rlprm.experience.generation import GenerationBatch
from rlprm.metrics.steps import BinaryScores
from rlprm.rewards.manager import TokenScores
from rlprm.types import Failure, Rollout, Verdict

Record = dict[str, Any]


def rollout_records(batch: GenerationBatch, advantages: Iterator[list[float]]) -> Iterator[Record]:
    """`advantages` has those that reach the loss, for each rollout's tokens in turn."""
    for slot, scored in batch.groups.items():
        totals = scored.totals
        for index, (rollout, grade) in enumerate(zip(scored.group.rollouts, scored.grades, strict=True)):
            results = {name: column[index] for name, column in scored.results.items()}
            problem = (seen := scored.group.seen_by(rollout)).problem
            yield {
                "group": slot,
                "problem": problem.id,
                "question": problem.query.question,
                "gold": problem.reference.answer or "\n".join(problem.reference.steps),
                "answer": grade and grade.answer,
                "correct": grade and grade.correct,
                "checker_timed_out": bool(grade and grade.timed_out),
                "truncated": rollout.truncated,
                "flat_group": slot in batch.flat,
                "settled_group": batch.settled[slot],
                "fork": rollout.fork and asdict(rollout.fork),
                "prompt_tokens": len(seen.prompt_ids),
                "tokens": sum(rollout.policy_mask),
                "entropy": sum(step.entropy for step in rollout.steps),
                "reward": totals[index],
                "rewards": {name: _one_number(result) for name, result in results.items()},
                "steps": _step_records(rollout, next(advantages), results),
                **({"lost": rollout.episode.fault} if rollout.episode else {}),
            }


def summarise(records: Sequence[Record]) -> dict[str, float]:
    """Named as in TRL where the meaning is the same."""
    lengths = [record["tokens"] for record in records]
    totals = map_reduce(records, itemgetter("group"), itemgetter("reward"))
    metrics = {
        "rollouts_per_group": len(records) / len(totals),
        "steps_per_answer": fmean(len(record["steps"]) for record in records),
        "completions/mean_length": fmean(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": fmean(record["truncated"] for record in records),
        "entropy": sum(record["entropy"] for record in records) / sum(lengths),
        "flat_groups": fmean({record["group"]: record["flat_group"] for record in records}.values()),
        "frac_reward_zero_std": fmean(len(set(own) - {None}) < 2 for own in totals.values()),
        "unscored_rollouts": fmean(None in record["rewards"].values() for record in records),
        "checker_timeouts": sum(record["checker_timed_out"] for record in records),
    }
    if "lost" in records[0]:
        metrics["lost_episodes"] = sum(record["lost"] is not None for record in records)
    if graded := [record for record in records if record["correct"] is not None]:
        metrics["accuracy"] = fmean(record["correct"] for record in graded)
        metrics["parsable"] = fmean(record["answer"] is not None for record in graded)
    for name in records[0]["rewards"]:
        if (auroc := _outcome_auroc(graded, name)) is not None:
            metrics[f"rewards/{name}/outcome_auroc"] = auroc
    return metrics | summarise_rewards(records)


def summarise_rewards(records: Sequence[Record]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    if totals := [record["reward"] for record in records if record["reward"] is not None]:
        metrics |= {"reward": fmean(totals), "reward_std": std(totals)}
    for name in records[0]["rewards"]:
        if scores := [record["rewards"][name] for record in records if record["rewards"][name] is not None]:
            metrics |= {f"rewards/{name}/mean": fmean(scores), f"rewards/{name}/std": std(scores)}
    return metrics


def _outcome_auroc(graded: Sequence[Record], name: str) -> float | None:
    """How well a rollout's lowest step score tells a right answer from a wrong one."""
    scores = ([s for step in record["steps"] if (s := step["scores"].get(name)) is not None] for record in graded)
    pairs = [(min(own), record["correct"]) for own, record in zip(scores, graded, strict=True) if own]
    return BinaryScores(pairs).auroc()


def summarise_calls(records: Sequence[Record]) -> dict[str, float]:
    """A call on a shared step is counted once under each kind of failure, since it ran once."""
    calls = [call for record in records for step in record["steps"] for call in step["calls"]]
    failures = Counter(
        call["failure"]
        for record in records
        for step in record["steps"][record["fork"]["steps"] if record["fork"] else 0 :]
        for call in step["calls"]
    )
    return {
        "tools/call_frequency": len(calls) / len(records),
        "tools/failure_frequency": fmean([call["failure"] is not None for call in calls] or [0]),
        **{f"tools/{failure}": failures[failure] for failure in get_args(Failure)},
    }


def _one_number(result: Any) -> float | None:
    """A score as it is, step and token scores by their mean, and call scores by their sum."""
    if isinstance(result, Verdict | TokenScores):
        scores = [score for score in (result.scores if isinstance(result, Verdict) else result) if score is not None]
        return fmean(scores) if scores else None
    return sum(result) if isinstance(result, list) else result


def _step_records(rollout: Rollout, advantages: list[float], results: dict[str, Any]) -> list[Record]:
    """A step's or a call's advantage is that of its first token. Where each token has its own, it is their mean."""
    by_token = any(isinstance(result, TokenScores) for result in results.values())
    call_scores = {name: iter(result) for name, result in results.items() if isinstance(result, list)}
    steps: list[Record] = []
    start = 0
    for step in rollout.steps:
        calls = [
            {"tool": call.tool, "arguments": dict(call.arguments), "output": call.output, "failure": call.failure}
            | {"advantage": advantages[call.tokens.start], "scores": {n: next(s) for n, s in call_scores.items()}}
            for call in step.calls
        ]
        mean = sum(advantages[start : start + len(step.ids)]) / max(step.policy_tokens, 1)
        record: Record = {"text": step.text, "role": step.role, "advantage": mean if by_token else advantages[start]}
        steps.append(record | {"scores": {}, "evidence": {}, "calls": calls})
        start += len(step.ids)
    for name, verdict in results.items():
        if isinstance(verdict, Verdict):
            for index, score in zip(rollout.scorable, verdict.scores, strict=True):
                steps[index]["scores"][name] = score
            for index, passages in zip(rollout.scorable, verdict.evidence, strict=False):
                steps[index]["evidence"][name] = [asdict(passage) for passage in passages]
            for index, critique in zip(rollout.scorable, verdict.critiques, strict=False):
                steps[index].setdefault("critiques", {})[name] = critique
    return steps
