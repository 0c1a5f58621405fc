"""A training run's report. The run need not have finished."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from rlprm.experiments.findings import DIVERSITY, Diversity
from rlprm.experiments.report import charts
from rlprm.experiments.report.document import Block, Chart, Document, Measure, ReportTable, viewer
from rlprm.files.records import read_json
from rlprm.files.yaml import read_yaml
from rlprm.metrics.estimates import paired_gain, wilson_interval
from rlprm.metrics.steps import BinaryScores
from rlprm.plugins import name_of
from rlprm.runs.folder import METRICS, PREDICTIONS, ROLLOUTS, RunFolder

_WINDOWS = 20

Answers = dict[str, dict[str, list[bool]]]
"""By evaluation set, and then by phase."""


def run_report(folder: RunFolder) -> Document:
    answers: Answers = defaultdict(lambda: defaultdict(list))
    for row in folder.read(PREDICTIONS):
        if "correct" in row:
            answers[row["set"]][row["phase"]].append(row["correct"])
    outcomes, scores = _scan(folder)
    updates, summary = sorted(outcomes), folder.summary() if folder.is_finished else {}
    shown = {*updates[:1], *updates[len(updates) // 2 :][:1], *updates[-1:]}
    sections: dict[str, Iterable[Block]] = {
        "Held-out accuracy": _held_out(answers),
        "Rewards": _rewards(read_yaml(folder.recipe), summary) if folder.recipe.exists() else [],
        "Learning curves": _curves(outcomes, list(folder.read(METRICS))),
        "Cost": _costs(summary) if summary else [],
        "Calibration": _calibration(scores) if scores else [],
        "Diversity": _diversity(folder.path / DIVERSITY) if (folder.path / DIVERSITY).exists() else [],
        "Rollouts": viewer(folder.read(ROLLOUTS), lambda r: f"Update {r['update']}" if r["update"] in shown else None),
    }
    return Document(f"Run: {folder.path.name}", _finding(answers, folder.is_finished), sections)


def _scan(folder: RunFolder) -> tuple[dict[int, list[bool]], dict[str, list[tuple[float, bool]]]]:
    """Each update's outcomes; and by step reward, each rollout's lowest score with its outcome."""
    outcomes: dict[int, list[bool]] = {}
    scores = defaultdict(list)
    for record in folder.read(ROLLOUTS):
        graded = outcomes.setdefault(record["update"], [])
        if record["correct"] is not None:
            graded.append(record["correct"])
            for name in record["rewards"]:
                if own := [score for step in record["steps"] if (score := step["scores"].get(name)) is not None]:
                    scores[name].append((min(own), record["correct"]))
    return outcomes, scores


def _finding(answers: Answers, is_finished: bool) -> Iterator[str]:
    if not is_finished:
        yield "The run has not finished."
    elif not answers:
        yield "The run has no held-out result. Set data.eval to get one."
    for name, phases in answers.items():
        before, after, change = _share(phases["before"]), _share(phases["after"]), _change(phases)
        if change.value is not None:
            yield f"On {name}, accuracy went from {before.value:.1%} to {after.value:.1%}: {change} points."
        elif after.value is not None:
            yield f"On {name}, accuracy is {after}."
    if is_finished and answers:
        yield "Intervals are 95%, and allow for the choice of problems. Another seed may differ by more."


def _held_out(answers: Answers) -> Iterator[Block]:
    changes = {name: _change(phases) for name, phases in answers.items()}
    if rows := [[name, _share(own["before"]), _share(own["after"]), changes[name]] for name, own in answers.items()]:
        yield ReportTable("accuracy", ["Set", "Before RL", "After RL", "Change in points"], rows)
    if any(change.value is not None for change in changes.values()):
        yield Chart("differences", "Change in accuracy", charts.intervals(changes, "Change (points)"))


def _rewards(recipe: dict[str, Any], summary: dict[str, Any]) -> list[Block]:
    """A reward's class may choose its rule, and then only the summary has it. RLAG uses no rewards."""
    rows = []
    for spec in recipe["rewards"]:
        credit = spec.get("credit") or {}
        named = name_of(credit.get("use") or credit.get("rule") or "the reward's default")
        rule = summary.get("credit_rules", {}).get(spec["name"], named)
        rows.append([spec["name"], Measure(spec["weight"]), rule or "none"])
    return [] if recipe.get("rlag") else [ReportTable("rewards", ["Reward", "Weight", "Credit rule"], rows)]


def _curves(outcomes: dict[int, list[bool]], logs: list[dict[str, Any]]) -> Iterator[Block]:
    """Updates are pooled into windows, since each has few rollouts."""
    tokens = {0: 0, **{row["update"]: row["sampled_tokens"] for row in logs if "sampled_tokens" in row}}
    spent = partial(np.interp, xp=list(tokens), fp=list(tokens.values()))
    graded = sorted(update for update in outcomes if outcomes[update])
    lines = defaultdict(list)
    for window in filter(len, np.array_split(graded, _WINDOWS)):
        pooled = [right for update in window for right in outcomes[update]]
        lines["training rollouts"].append((spent(window.mean()), fmean(pooled), *wilson_interval(pooled)))
    validated = {spent(row["update"]): row["eval_accuracy"] for row in logs if "eval_accuracy" in row}
    for x, accuracy in validated.items():
        lines["validation, greedy"].append((x, accuracy, accuracy, accuracy))
    if lines:
        yield "The band is a 95% interval that takes rollouts as independent, so it is too narrow if problems vary."
        yield Chart("cost", "Accuracy against sampled tokens", charts.curves(lines, "Accuracy (%)"))


def _costs(summary: dict[str, Any]) -> list[Block]:
    seconds = summary.get("seconds_by_phase", {"in all": summary["seconds"]})
    amounts = {f"Seconds: {phase}": amount for phase, amount in seconds.items()}
    amounts |= {key.capitalize(): amount for key, amount in summary.items() if "_tokens" in key}
    rows = [[name.replace("_", " "), Measure(amount, "count")] for name, amount in amounts.items()]
    return [ReportTable("costs", ["Cost", "Amount"], rows)]


def _calibration(scores: dict[str, list[tuple[float, bool]]]) -> Iterator[Block]:
    bins = {name: BinaryScores(pairs).reliability() for name, pairs in scores.items()}
    yield "Each rollout's lowest step score, against whether its answer was right. Area is the share of rollouts."
    yield Chart("calibration", "Step scores against outcomes", charts.reliability(bins, "Right answers (%)"))


def _diversity(file: Path) -> list[Block]:
    diversity, rows = read_json(Diversity, file), []
    for each in diversity.changes:
        change = Measure(each.after - each.before, "signed", each.interval)
        rows.append([each.domain, each.measure, Measure(each.before), Measure(each.after), change])
    return [
        f"Within {diversity.samples} answers to a prompt at temperature 1, averaged over up to {diversity.prompts} "
        "prompts of each domain. Higher is more diverse.",
        ReportTable("diversity", ["Domain", "Measure", "Before RL", "After RL", "Change"], rows),
        *diversity.notes,
    ]


def _share(flags: list[bool]) -> Measure:
    return Measure(fmean(flags), "percent", wilson_interval(flags)) if flags else Measure(None)


def _change(phases: dict[str, list[bool]]) -> Measure:
    if not 0 < len(phases["before"]) == len(phases["after"]):
        return Measure(None)
    gain, interval = paired_gain(phases["before"], phases["after"])
    return Measure(gain, "points", interval)
