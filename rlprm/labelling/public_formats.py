"""Published files of step labels, whose step indices differ."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.tasks.readers.columns import as_list, as_text, as_truth
from rlprm.types import LabelledTrace, Query, Trace


def read_public(record: Record, neutral: bool | None) -> Iterator[LabelledTrace]:
    fields, keys = record.fields, record.fields.keys()
    if keys >= {"problem", "steps", "label"}:  # ProcessBench: from 0, and -1 for none
        labelled = _by_first_error(record, "problem", "steps", "label", first=0, none=(-1,))
        subset, dash, _ = str(fields.get("id")).rpartition("-")
        about = {"generator": fields.get("generator"), "domain": fields.get("domain") or (dash and subset)}
        outcome = as_truth(fields.get("final_answer_correct"), "final_answer_correct", record.where)
        yield replace(labelled, outcome=outcome, about={key: value for key, value in about.items() if value})
    elif "model_output_steps" in keys:  # MR-GSM8K: from 1, and "N/A" for none
        key = "model_output_solution_first_error_step"
        labelled = _by_first_error(record, "question", "model_output_steps", key, first=1, none=("N/A", None))
        outcome = {"correct": True, "wrong": False}.get(str(fields.get("model_output_answer_correctness")))
        reason = fields.get("model_output_solution_first_error_reason")
        critiques = tuple(reason if label is False and isinstance(reason, str) else None for label in labelled.labels)
        yield replace(labelled, outcome=outcome, critiques=critiques if any(critiques) else ())
    elif keys >= {"input", "steps", "mistake_index"}:  # BIG-Bench Mistake: from 0, and null for none
        labelled = _by_first_error(record, "input", "steps", "mistake_index", first=0, none=(None,))
        yield replace(labelled, outcome=fields.get("answer") == fields["target"] if "target" in keys else None)
    elif isinstance(fields.get("question"), Mapping) and isinstance(fields.get("label"), Mapping):
        try:
            yield from _prm800k(record, neutral)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise UserError(f"{record.where}: this is not a whole PRM800K record ({error!r}). Correct it.") from None
    else:
        raise UserError(
            f"{record.where}: these are not step labels (the row has: {', '.join(keys) or 'no keys'}). Give "
            "`question`, `steps` and `labels`, or ProcessBench, PRM800K, MR-GSM8K, BIG-Bench Mistake or TRL's format."
        )


def _by_first_error(
    record: Record, question: str, steps: str, key: str, first: int, none: tuple[Any, ...]
) -> LabelledTrace:
    fields, where = record.fields, record.where
    texts = tuple(as_list(fields.get(steps), steps, where, of=str))
    number = fields.get(key, "missing")
    if isinstance(number, str | float) and str(number).strip().removeprefix("-").removesuffix(".0").isdecimal():
        number = int(float(number))
    if number in none:
        labels: list[bool | None] = [True] * len(texts)
    elif type(number) is int and 0 <= (index := number - first) < len(texts):
        labels = [*[True] * index, False, *[None] * (len(texts) - index - 1)]
    else:
        raise UserError(
            f"{where}: '{key}' is {number!r:.60}. Write the number of the first wrong step, from {first} to "
            f"{len(texts) - 1 + first}, or {json.dumps(none[0])} if there is none."
        )
    return _plain(as_text(fields.get(question), question, where), texts, labels)


def _prm800k(record: Record, neutral: bool | None) -> Iterator[LabelledTrace]:
    """The chosen path, then a trace for each rated completion that leaves it."""
    question = as_text(record.fields["question"]["problem"], "question.problem", record.where)
    ratings = {1: True, 0: neutral, -1: False, None: None}
    path: list[tuple[str, bool | None]] = []
    branches = []
    for step in record.fields["label"]["steps"]:
        rated = [(each["text"], ratings[each["rating"]]) for each in step["completions"] or ()]
        chosen, human = step.get("chosen_completion"), step.get("human_completion")
        branches += [[*path, each] for place, each in enumerate(rated) if place != chosen and each[1] is not None]
        if chosen is None and human is None:
            break
        path.append(rated[chosen] if chosen is not None else (human["text"], True))
    else:
        branches.insert(0, path)  # a path that breaks off is whole in the branches that end it
    for steps in filter(None, branches or [path]):
        labelled = _plain(question, tuple(text for text, _ in steps), [label for _, label in steps])
        yield replace(labelled, about={"tree": record.where.rpartition(", ")[2]})


def _plain(question: str, steps: tuple[str, ...], labels: list[bool | None]) -> LabelledTrace:
    return LabelledTrace(Trace(Query(question), steps), tuple(labels), (None,) * len(steps))
