"""A training run's report. The run need not have finished."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import numpy as np

from rlprm.experiments.diversity.findings import FILE, Diversity
from rlprm.experiments.report import charts
from rlprm.experiments.report.document import Block, Cell, Chart, Document, Measure, Table, viewer
from rlprm.metrics.estimates import paired_gain, wilson_interval
from rlprm.metrics.steps import BinaryScores
from rlprm.runs.folder import METRICS, PREDICTIONS, ROLLOUTS, RunFolder
from rlprm.validation import read_json

_WINDOWS = 20

Answers = dict[str, dict[str, list[bool]]]
"""By evaluation set, and then by phase."""


def run_report(folder: RunFolder) -> Document:
    answers: Answers = defaultdict(lambda: defaultdict(list))
    for row in folder.read(PREDICTIONS):
        answers[row["set"]][row["phase"]].append(row["correct"])
    outcomes, scores, rounds = _scan(folder)
    shown = {*rounds[:1], *rounds[len(rounds) // 2 :][:1], *rounds[-1:]}
    sections = {
        "Held-out accuracy": _held_out(answers),
        "Learning curves": _curves(outcomes, list(folder.read(METRICS))),
        "Cost": _costs(folder.summary()) if folder.is_finished else [],
        "Calibration": _calibration(scores),
        "Diversity": _diversity(read_json(Diversity, folder.path / FILE)) if (folder.path / FILE).exists() else [],
        "Rollouts": viewer(folder.read(ROLLOUTS), lambda r: f"Update {r['update']}" if r["update"] in shown else None),
    }
    return Document(f"Run: {folder.path.name}", list(_finding(answers, folder.is_finished)), sections)


def _scan(folder: RunFolder) -> tuple[dict[int, list[bool]], dict[str, list[tuple[float, bool]]], list[int]]:
    """Outcomes by update; each step reward's lowest score in a rollout, with its outcome; and the updates."""
    outcomes, scores, rounds = defaultdict(list), defaultdict(list), set()
    for record in folder.read(ROLLOUTS):
        rounds.add(record["update"])
        if record["correct"] is not None:
            outcomes[record["update"]].append(record["correct"])
            for name in record["rewards"]:
                if own := [score for step in record["steps"] if (score := step["scores"].get(name)) is not None]:
                    scores[name].append((min(own), record["correct"]))
    return outcomes, scores, sorted(rounds)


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


def _held_out(answers: Answers) -> list[Block]:
    changes = {name: _change(phases) for name, phases in answers.items()}
    rows: list[list[Cell]] = [
        [name, _share(phases["before"]), _share(phases["after"]), changes[name]] for name, phases in answers.items()
    ]
    blocks: list[Block] = [Table("accuracy", ["Set", "Before RL", "After RL", "Change in points"], rows)] * bool(rows)
    if any(change.value is not None for change in changes.values()):
        blocks.append(Chart("differences", "Change in accuracy", charts.intervals(changes, "Change (points)")))
    return blocks


def _curves(outcomes: dict[int, list[bool]], logs: list[dict[str, Any]]) -> list[Block]:
    """Updates are pooled into windows, since each has few rollouts."""
    tokens = {0: 0, **{row["update"]: row["sampled_tokens"] for row in logs if "sampled_tokens" in row}}

    def spent(update: float) -> float:
        return float(np.interp(update, list(tokens), list(tokens.values())))

    lines = {}
    if outcomes:
        windows = np.array_split(sorted(outcomes), min(len(outcomes), _WINDOWS))
        pooled = [[right for update in window for right in outcomes[update]] for window in windows]
        low, high = zip(*map(wilson_interval, pooled), strict=True)
        lines["training rollouts"] = charts.Curve(
            [spent(w.mean()) for w in windows], list(map(fmean, pooled)), low, high
        )
    if validated := {spent(row["update"]): row["eval_accuracy"] for row in logs if "eval_accuracy" in row}:
        accuracies = list(validated.values())
        lines["validation, greedy"] = charts.Curve(list(validated), accuracies, accuracies, accuracies)
    if not lines:
        return []
    return [
        "The band is a 95% interval that takes rollouts as independent, so it is too narrow if problems vary much.",
        Chart("cost", "Accuracy against sampled tokens", charts.curves(lines, "Sampled tokens", "Accuracy (%)")),
    ]


def _costs(summary: dict[str, Any]) -> list[Block]:
    rows: list[list[Cell]] = [
        [f"Seconds: {phase.replace('_', ' ')}", Measure(seconds, "count")]
        for phase, seconds in summary.get("seconds_by_phase", {"in all": summary["seconds"]}).items()
    ]
    rows += [
        [key.replace("_", " ").capitalize(), Measure(summary[key], "count")] for key in summary if "_tokens" in key
    ]
    return [Table("costs", ["Cost", "Amount"], rows)]


def _calibration(scores: dict[str, list[tuple[float, bool]]]) -> list[Block]:
    if not scores:
        return []
    bins = {name: BinaryScores(pairs).reliability() for name, pairs in scores.items()}
    return [
        "Each rollout's lowest step score, against whether its answer was right. Area is the share of rollouts.",
        Chart("calibration", "Step scores against outcomes", charts.reliability(bins, "Right answers (%)")),
    ]


def _diversity(diversity: Diversity) -> list[Block]:
    rows: list[list[Cell]] = [
        [
            each.domain,
            each.measure,
            Measure(each.before),
            Measure(each.after),
            Measure(each.change, "signed", each.interval),
        ]
        for each in diversity.changes
    ]
    return [
        f"Within {diversity.samples} answers to a prompt at temperature 1, averaged over up to {diversity.prompts} "
        "prompts of each domain. Higher is more diverse.",
        Table("diversity", ["Domain", "Measure", "Before RL", "After RL", "Change"], rows),
        *diversity.notes,
    ]


def _share(flags: list[bool]) -> Measure:
    return Measure(fmean(flags), "percent", wilson_interval(flags)) if flags else Measure(None)


def _change(phases: dict[str, list[bool]]) -> Measure:
    if not 0 < len(phases["before"]) == len(phases["after"]):
        return Measure(None)
    gain, interval = paired_gain(phases["before"], phases["after"])
    return Measure(gain, "points", interval)
