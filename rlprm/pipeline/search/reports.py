"""What a search found: as metrics, as a plot, and as the trail behind one answer."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from rlprm.files.text import printable
from rlprm.metrics.estimates import mean_interval, paired_gain, pass_at, wilson_interval
from rlprm.search.base import ScoredStep, SearchResult
from rlprm.types import Query

AnswerRow = Mapping[str, Any]

_CEILING = "pass"


def summarise(rows: Sequence[AnswerRow], methods: Sequence[str], n: int) -> dict[str, Any]:
    """Each method's metrics at `n`, then pass@k and the curve. Costs are means over questions."""
    runs: defaultdict[tuple[str, int], list[AnswerRow]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row["n"], row["index"])):
        runs[row["method"], row["n"]].append(row)
    points = {key: _metrics(own, runs.get(("majority", key[1]))) for key, own in runs.items()}
    summary: dict[str, Any] = {method: points[method, 1 if method == "greedy" else n] for method in methods}
    summary["eval_size"] = len({row["index"] for row in rows})
    if sampled := runs.get(("majority", n)):
        summary["pass_at"] = {str(k): _pass_at(k, sampled) for k in sorted({*(2**p for p in range(n.bit_length())), n})}
    summary["curve"] = [{"method": method, **metrics} for (method, _), metrics in points.items()]
    summary["curve"] += [
        {"method": _CEILING, "n": size, **_costs(own), **_pass_at(size, own)}
        for (method, size), own in runs.items()
        if method == "majority"
    ]
    return summary


def _metrics(rows: Sequence[AnswerRow], majority: Sequence[AnswerRow] | None) -> dict[str, Any]:
    correct = [row["correct"] for row in rows]
    metrics = {"n": rows[0]["n"], "accuracy": fmean(correct), "interval": wilson_interval(correct), **_costs(rows)}
    metrics["parsable"] = fmean(row["answer"] is not None for row in rows)
    metrics["out_of_budget"] = fmean(row["out_of_budget"] for row in rows)
    if majority and rows[0]["method"] not in ("majority", "greedy"):
        voted = [row["correct"] for row in majority]
        metrics["gain_over_majority"], metrics["gain_interval"] = paired_gain(voted, correct)
    return metrics


def _costs(rows: Sequence[AnswerRow]) -> dict[str, float]:
    return {name: fmean(row["cost"][name] for row in rows) for name in rows[0]["cost"]}


def _pass_at(k: int, rows: Sequence[AnswerRow]) -> dict[str, Any]:
    chances = [pass_at(k, row["branches"], row["right_branches"]) for row in rows]
    if set(chances) <= {0, 1}:  # a bootstrap of equal values would claim certainty
        return {"accuracy": fmean(chances), "interval": wilson_interval(list(map(bool, chances)))}
    return {"accuracy": fmean(chances), "interval": mean_interval(chances)}


def describe_summary(name: str, summary: Mapping[str, Any]) -> str:
    lines = [
        f"{printable(name)}: {summary['eval_size']} problems, with 95% intervals and the cost of a question",
        f"  {'':14} {'n':>4}  {'accuracy':24} {'policy tokens':>13} {'scorer tokens':>13} {'seconds':>8}",
    ]
    for point in sorted(summary["curve"], key=lambda point: point["n"]):
        if point["method"] != _CEILING:
            costs = f"{point['policy_tokens']:13.0f} {point['scorer_tokens']:13.0f} {point['seconds']:8.2f}"
            lines.append(f"  {point['method']:14} {point['n']:4}  {_share(point):24} {costs}{''.join(_remarks(point))}")
    lines += [f"  {f'pass@{k}':19}  {_share(metrics)}" for k, metrics in summary.get("pass_at", {}).items()]
    return "\n".join(lines)


def _share(metrics: Mapping[str, Any]) -> str:
    interval = f" ({metrics['interval'][0]:.1%} to {metrics['interval'][1]:.1%})" if metrics["interval"] else ""
    return f"{metrics['accuracy']:6.1%}{interval}"


def _remarks(point: Mapping[str, Any]) -> Iterator[str]:
    steps = point["scored_steps"] + point["unscored_steps"]
    if point["method"] == "agent" and steps:
        yield f"  searched at {point['retrievals'] / steps:.0%} of steps"
    if point["unscored_steps"]:
        yield f"  {point['unscored_steps'] / steps:.1%} of steps got no score"
    if point["parsable"] < 0.9:
        yield f"  {1 - point['parsable']:.0%} gave no answer"


def plot_curve(points: Sequence[Mapping[str, Any]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    by_tokens, by_seconds = figure.subplots(1, 2, sharey=True)
    for method in dict.fromkeys(point["method"] for point in points):
        own = [point for point in points if point["method"] == method]
        style = {"color": "grey", "linestyle": ":"} if method == _CEILING else {"marker": "o", "markersize": 4}
        label, accuracies = "pass@n (the ceiling)" if method == _CEILING else method, [100 * p["accuracy"] for p in own]
        by_tokens.plot([p["policy_tokens"] + p["scorer_tokens"] for p in own], accuracies, label=label, **style)
        by_seconds.plot([point["seconds"] for point in own], accuracies, **style)
    by_tokens.set(xscale="log", xlabel="Tokens a question: the policy's and the scorer's", ylabel="Accuracy (%)")
    by_seconds.set(xscale="log", xlabel="Seconds a question")
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(f"Accuracy against compute, at n = {', '.join(map(str, sorted({p['n'] for p in points})))}")
    figure.savefig(file, dpi=120)


def describe_result(query: Query, result: SearchResult) -> str:
    """Each chosen step with its evidence, and under it the branches that left the path there."""
    lines, pruned = [printable(query.asked)], Counter(result.pruned)
    for depth in range(len(result.steps) + 1):
        for step in result.steps[depth : depth + 1]:
            lines.append(f"{_scored(step)}{'  (no search)' * (step.searched is False)}")
            lines += [f"          critique: {printable(step.critique)}"] * bool(step.critique)
            lines += [f"          [{printable(each.id)}] {printable(each.text)}" for each in step.evidence]
        for branch, count in pruned.items():
            if branch.steps_shared_with(result.chosen) == depth:
                for place, step in enumerate(branch.steps[depth:]):
                    lines.append(f"      {'      ' if place else 'pruned'}{_scored(step)}")
                    lines[-1] += f"  ({count} times)" * (count > 1 and not place)
    cost = result.cost
    lines.append("No answer was reached." if result.answer is None else f"Answer: {printable(result.answer)}")
    lines.append(f"{cost.policy_tokens} policy tokens, {cost.scorer_tokens} scorer tokens, {cost.seconds:.1f} s")
    return "\n".join(lines) + "; the budget ran out" * result.out_of_budget


def _scored(step: ScoredStep) -> str:
    return f"  {'  - ' if step.score is None else f'{step.score:.2f}'}  {printable(step.text)}"
