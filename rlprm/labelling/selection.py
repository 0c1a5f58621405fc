"""Choosing the traces that a PRM likes best, as data for supervised training."""

from collections.abc import Sequence

from rlprm.scorers.base import Aggregation, StepScorer, aggregate_scores
from rlprm.tasks.answers import extract_answer
from rlprm.types import LabelledTrace, Problem, Reference


def select(traces: Sequence[LabelledTrace], scorer: StepScorer, rule: Aggregation, count: int) -> list[Problem]:
    """Best first, and one for each question. A trace must end in an answer that is not known to be wrong."""
    sound = (item for item in traces if item.outcome is not False and "dropped" not in item.about)
    usable = [item for item in sound if len(item.trace.steps) > 1 and extract_answer(item.trace.steps[-1])]
    totals = (aggregate_scores(verdict, rule) for verdict in scorer.score([item.trace for item in usable]))
    scored = [(total, item) for total, item in zip(totals, usable, strict=True) if total is not None]
    best: dict[tuple[str, str], Problem] = {}
    for total, item in sorted(scored, key=lambda pair: -pair[0]):
        query, (*steps, last) = item.trace.query, item.trace.steps
        steps += [] if last.lower().startswith("answer") else [last]
        reference = Reference(str(extract_answer(last)), tuple(steps))
        best.setdefault((query.asked, query.context), Problem(item.id, query, reference, {"prm_score": total}))
    return list(best.values())[:count]
