"""What `rlprm prm eval` and `rlprm prm score` gather and show, and calibrating on it."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from more_itertools import map_reduce, sliced
from tqdm.auto import tqdm

from rlprm.errors import UserError
from rlprm.files.records import as_list, as_text, read_records
from rlprm.files.text import printable
from rlprm.metrics.solutions import Solution
from rlprm.metrics.steps import Metrics, Scored, counted_steps, question_key
from rlprm.runs.storage import is_cached
from rlprm.scorers.base import StepScorer
from rlprm.scorers.saved import Calibration, CalibrationMethod, SavedPrm
from rlprm.tasks.answers import final_answer, first_spellings
from rlprm.types import LabelledTrace, Trace, Verdict

logger = logging.getLogger(__name__)

_BATCH = 64


def verdicts_of(scorer: StepScorer, traces: Sequence[Trace]) -> Iterator[Verdict | None]:
    with tqdm(desc="Scoring", total=len(traces), unit="trace", delay=2) as progress:
        for batch in sliced(traces, _BATCH):
            yield from scorer.score(batch)
            progress.update(len(batch))


def scored_by(scorer: StepScorer, traces: Sequence[LabelledTrace]) -> list[Scored]:
    verdicts = verdicts_of(scorer, [item.trace for item in traces])
    return [(item, _padded(v.scores if v else (), item)) for item, v in zip(traces, verdicts, strict=True)]


def solutions(scored: Sequence[Scored]) -> Iterator[Solution]:
    """Those that have a score and are known to be right or wrong. A solution's score is its worst step's."""
    for question, own in map_reduce(scored, lambda pair: question_key(pair[0])).items():
        texts = ["\n".join(item.trace.steps) for item, _ in own]
        answers = first_spellings([final_answer(text, own[0][0].trace.query.options) for text in texts])
        for (item, scores), text, answer in zip(own, texts, answers, strict=True):
            known, correct = [score for score in scores if score is not None], _is_correct(item)
            if known and correct is not None:
                votes = 0 if answer is None else answers.count(answer)
                yield Solution(question, correct, min(known), -len(text), votes / len(own))


def _is_correct(item: LabelledTrace) -> bool | None:
    """By its answer, or failing that by its steps."""
    if item.outcome is not None:
        return item.outcome
    return False if False in item.labels else None if None in item.labels else True


def given_scores(path: Path, traces: Sequence[LabelledTrace], partial: bool = False) -> list[Scored]:
    """Rows of `id` and `scores`, one for each trace. With `partial`, the traces are some, and may be cut short."""
    rows: dict[str, list[float | None]] = {}
    wanted = {item.id: item for item in traces}
    for record in read_records(path):
        where, fields = record.where, {key.strip().lower(): value for key, value in record.fields.items()}
        name = as_text(fields.get("id"), "id", where)
        if name in rows or not (partial or name in wanted):
            problem = "is repeated" if name in rows else f"is not among the labels', such as '{traces[0].id}'"
            raise UserError(f"{where}: the id '{name}' {problem}. Give one row for each trace.")
        given = fields.get("scores", "")
        rows[name] = [] if given is None else [_probability(each, where) for each in as_list(given, "scores", where)]
        if given is not None and not partial and len(rows[name]) != (steps := len(wanted[name].labels)):
            raise UserError(
                f"{where}: there are {len(rows[name])} scores for {steps} steps. Give one for each, or null."
            )
    if missing := [name for name in wanted if name not in rows]:
        raise UserError(f"{path}: {len(missing)} traces have no scores, such as '{missing[0]}'. Give one row for each.")
    return [(item, _padded(rows[item.id], item)) for item in traces]


def calibrate(
    scorer: Any,
    folder: str | None,
    method: CalibrationMethod,
    traces: Sequence[LabelledTrace],
    measured_on: Sequence[LabelledTrace],
) -> None:
    """Fits a calibration to the scorer's raw scores, and saves it in the scorer's folder."""
    if folder is None or not hasattr(scorer, "calibration"):
        raise UserError("Only a folder from `rlprm prm train` can keep a calibration. Leave out --calibrate-on.")
    if is_cached(folder):
        raise UserError(f"{folder} belongs to the cache or to a run, which rely on it as it is. Calibrate a copy.")
    measured = {(item.trace.query.question, item.trace.query.context) for item in measured_on}
    if shared := sum((item.trace.query.question, item.trace.query.context) in measured for item in traces):
        logger.warning("%d calibration traces are on questions that are measured too, which flatters ECE.", shared)
    scorer.calibration = Calibration()
    steps = [step for step in counted_steps(scored_by(scorer, traces)) if step.score is not None]
    scorer.calibration = Calibration.fit(method, [step.score or 0.0 for step in steps], [step.label for step in steps])
    replace(SavedPrm.read(folder), calibration=scorer.calibration).write()


def agreement(marked: Sequence[LabelledTrace]) -> Metrics:
    """Between analysts' marks and the labels that the file had."""
    same = [item.labels[-1] == item.about["was"] for item in marked if item.about["was"] is not None]
    return {"compared_with_labels": len(same), "agreement_with_labels": sum(same) / len(same) if same else None}


def _probability(value: Any, where: str) -> float | None:
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.inf
    if not (0 <= number <= 1 or math.isnan(number)):
        raise UserError(f"{where}: the score {value!r:.40} is no probability. Write a number from 0 to 1, or null.")
    return None if math.isnan(number) else number


def _padded(scores: Sequence[float | None], item: LabelledTrace) -> list[float | None]:
    return [*scores, *[None] * len(item.labels)][: len(item.labels)]


def describe_metrics(metrics: Metrics) -> str:
    lines = [f"{metrics['traces']} traces; {metrics['steps']} steps scored, {metrics['wrong_steps']} of them wrong"]
    lines[0] += f"; {metrics['unscored_steps']} steps have no score" * bool(metrics["unscored_steps"])
    lines += [f"  {name:6} {_metric(metrics, name.lower())}" for name in ("F1", "AUROC", "ECE", "Brier")]
    lines += describe_solutions(metrics) if metrics.get("auroc_pooled") is not None else ()
    if metrics.get("compared_with_labels"):
        share, count = metrics["agreement_with_labels"], metrics["compared_with_labels"]
        lines.append(f"The sheet agrees with the file's labels on {share:.0%} of {count} steps.")
    for key in ("domain", "generator", "error"):
        slices = metrics[f"by_{key}"]
        lines += [f"By {key}:"] * (len(slices) > 1)
        for name, own in slices.items() if len(slices) > 1 else ():
            other = f"caught {own['caught']:.0%}" if key == "error" else f"F1 {_metric(own, 'f1')}"
            lines.append(f"  {printable(name):28} {own['wrong_steps']:5} wrong  AUROC {_metric(own, 'auroc')}  {other}")
    return "\n".join(lines)


def describe_solutions(metrics: Metrics) -> Iterator[str]:
    yield f"{metrics['solutions']} whole solutions; {metrics['mixed_questions']} questions have right and wrong ones:"
    yield f"  {'':9} {'AUROC within a question':24} {'AUROC, pooled':24} Its choice is right"
    for name, own in {"PRM": metrics, **metrics["baselines"]}.items():
        within, pooled, chosen = (_metric(own, key) for key in ("auroc_within_question", "auroc_pooled", "best_of_n"))
        yield f"  {name:9} {within:24} {pooled:24} {chosen}"


def describe_verdict(trace: Trace, verdict: Verdict | None) -> str:
    lines = [printable(trace.query.asked)]
    for index, step in enumerate(trace.steps):
        score = verdict.scores[index] if verdict else None
        lines.append(f"  {'  - ' if score is None else f'{score:.2f}'}  {printable(step)}")
        if verdict and verdict.critiques and verdict.critiques[index]:
            lines.append(f"          critique: {printable(verdict.critiques[index])}")
        for passage in verdict.evidence[index] if verdict and verdict.evidence else ():
            lines.append(f"          [{printable(passage.id)}] {printable(passage.text)}")
    if verdict and verdict.trajectory is not None:
        lines.append(f"  {verdict.trajectory:.2f}  (the whole trace)")
    return "\n".join(lines)


def _metric(metrics: Metrics, name: str) -> str:
    if metrics[name] is None:
        return "undefined"
    interval = metrics[f"{name}_interval"]
    return f"{metrics[name]:.3f}" + (f" ({interval[0]:.3f} to {interval[1]:.3f})" if interval else "")
