"""Files of labelled traces: this package's format, published ones, spreadsheets, and blind sheets for analysts."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import groupby, pairwise
from pathlib import Path
from random import Random
from typing import Any

from rlprm.errors import UserError
from rlprm.files.records import (
    TRUTHS,
    Record,
    as_list,
    as_mapping,
    as_text,
    as_truth,
    check_step_count,
    read_parquet,
    read_records,
    structure_in,
)
from rlprm.files.tables import TABLES, read_table, table_text
from rlprm.labelling import with_first_error
from rlprm.tasks.layout import split_steps
from rlprm.types import LabelledTrace, Query, Trace

FORMAT = 1
_OWN_KEYS = {"format", "id", "question", "context", "options", "steps", "labels", "errors", "soft", "critiques"}
_OWN_KEYS |= {"outcome", "trajectory", "document"}
_LISTS = ("steps", "completions", "labels", "options", "soft", "errors", "critiques", "model_output_steps")
_OF_A_STEP = {"step": "steps", "label": "labels", "error": "errors", "critique": "critiques"}
_OF_A_TRACE = ("id", "question", "context", "document")
_BLIND_HEADER = ("item", "context", "question", "earlier steps", "step", "verdict (right or wrong)", "note")


def read_labels(
    path: str | Path, neutral: bool | None = True, need_labels: bool = True, encoding: str | None = "utf-8"
) -> list[LabelledTrace]:
    """The traces in a file of step labels.

    `neutral` is the label of PRM800K's steps that are right but make no progress. `encoding` is a text file's;
    None is UTF-8 too, for callers whose users cannot set another.
    """
    traces: dict[str, LabelledTrace] = {}
    suffix = Path(path).suffix.lower()
    read = _read_spreadsheet if suffix in TABLES else read_records
    records = read_parquet(path) if suffix == ".parquet" else read(path, encoding)
    for number, record in enumerate(records, start=1):
        fields = {key.strip().lower(): value for key, value in record.fields.items()}
        given = next((fields[key] for key in ("id", "uuid") if fields.get(key) is not None), None)
        name = f"{Path(path).stem}-{number}" if given is None else as_text(given, "id", record.where)
        if not need_labels and isinstance(fields.get("question"), str) and "labels" not in fields:
            fields = _with_blank_labels(fields, record.where)
        for branch, labelled in enumerate(_read(Record(fields, record.where), neutral)):
            check_step_count(labelled.trace.steps, record.where)
            unique = f"{name}.{branch}" if branch else name
            if unique in traces:
                raise UserError(f"{record.where}: the id '{unique}' is already used. Give each trace its own.")
            traces[unique] = replace(labelled, id=unique)
    if not traces:
        raise UserError(f"{path}: no labelled traces found. Write them with `rlprm prm label`.")
    return list(traces.values())


def label_line(labelled: LabelledTrace) -> str:
    """The line that `read_labels` reads back as this trace."""
    query = labelled.trace.query
    optional: dict[str, Any] = {"context": query.context, "options": dict(query.options), "soft": labelled.soft}
    optional |= {"errors": any(labelled.errors) and labelled.errors, "critiques": labelled.critiques}
    optional |= {"document": query.document}
    row = {"format": FORMAT, "id": labelled.id, "question": query.question, "steps": labelled.trace.steps}
    row |= {"labels": labelled.labels, "outcome": labelled.outcome, "trajectory": labelled.trajectory}
    return json.dumps(row | {key: value for key, value in optional.items() if value} | dict(labelled.about)) + "\n"


def _with_blank_labels(fields: dict[str, Any], where: str) -> dict[str, Any]:
    """A `response` is cut into steps by line."""
    steps = next((fields[key] for key in ("response", "completion", "steps") if key in fields), None)
    if steps is None:
        return fields
    steps = split_steps(steps) if isinstance(steps, str) else steps
    known = {"outcome": fields.get("outcome", fields.get("correct"))}
    return fields | known | {"steps": steps, "labels": [None] * len(as_list(steps, "steps", where))}


def _read(record: Record, neutral: bool | None) -> Iterator[LabelledTrace]:
    fields, keys = record.fields, record.fields.keys()
    if keys >= {"question", "steps", "labels"}:
        yield _own(record)
    elif keys >= {"prompt", "completions", "labels"}:  # TRL's stepwise format
        renamed = {"question": fields["prompt"], "steps": fields["completions"], "labels": fields["labels"]}
        yield _own(Record(renamed, record.where))
    elif keys >= {"problem", "steps", "label"}:  # ProcessBench: from 0, and -1 for none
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


def _own(record: Record) -> LabelledTrace:
    fields, where = record.fields, record.where
    if fields.get("format", FORMAT) not in (FORMAT, str(FORMAT)):
        raise UserError(f"{where}: labels of format {fields['format']}; this release reads {FORMAT}. Upgrade rlprm.")
    context = fields.get("context") or ""
    options = as_mapping(fields.get("options") or {}, "options", where)
    query = Query(
        as_text(fields.get("question"), "question", where),
        context if isinstance(context, str) else "\n".join(as_list(context, "context", where, of=str)),
        {letter: as_text(text, "options", where) for letter, text in options.items()},
        document=str(fields.get("document") or "").strip(),
    )
    trace = Trace(query, tuple(as_list(fields.get("steps"), "steps", where, of=str)))

    def by_step(key: str, *kinds: type) -> tuple[Any, ...]:
        values = as_list(fields.get(key) or [], key, where)
        if (values or key == "labels") and len(values) != len(trace.steps):
            raise UserError(f"{where}: there are {len(values)} {key} for {len(trace.steps)} steps. Give one for each.")
        if odd := [value for value in values if kinds and value is not None and not isinstance(value, kinds)]:
            raise UserError(f"{where}: '{key}' holds {odd[0]!r:.60}. Write a {kinds[0].__name__}, or null.")
        return tuple(values)

    soft = by_step("soft", float, int)
    if not all(value is None or 0 <= value <= 1 for value in soft):
        raise UserError(f"{where}: 'soft' holds a value that is not from 0 to 1. Write probabilities.")
    return LabelledTrace(
        trace,
        labels=tuple(as_truth(label, "labels", where) for label in by_step("labels")),
        errors=by_step("errors", str) or (None,) * len(trace.steps),
        outcome=as_truth(fields.get("outcome"), "outcome", where),
        trajectory=as_truth(fields.get("trajectory"), "trajectory", where),
        soft=soft,
        critiques=by_step("critiques", str),
        about={key: value for key, value in fields.items() if key not in _OWN_KEYS},
    )


def _by_first_error(
    record: Record, question: str, steps: str, key: str, first: int, none: tuple[Any, ...]
) -> LabelledTrace:
    fields, where = record.fields, record.where
    texts = tuple(as_list(fields.get(steps), steps, where, of=str))
    number = fields.get(key, "missing")
    if isinstance(number, str | float) and str(number).strip().removeprefix("-").removesuffix(".0").isdecimal():
        number = int(float(number))
    if number not in none and not (type(number) is int and first <= number < first + len(texts)):
        raise UserError(
            f"{where}: '{key}' is {number!r:.60}. Write the number of the first wrong step, from {first} to "
            f"{len(texts) - 1 + first}, or {json.dumps(none[0])} if there is none."
        )
    trace = Trace(Query(as_text(fields.get(question), question, where)), texts)
    return with_first_error(trace, None if number in none else number - first)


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
        texts, labels = zip(*steps, strict=True)
        about = {"tree": record.where.rpartition(", ")[2]}
        yield LabelledTrace(Trace(Query(question), texts), labels, (None,) * len(texts), about=about)


def _read_spreadsheet(path: str | Path, encoding: str | None) -> list[Record]:
    """As JSON Lines records, from a row for each step, or a row for each trace with lists in its cells."""
    rows = [
        Record({heading.lower(): str(cell) for heading, cell in each.fields.items()}, each.where)
        for each in read_table(path, _is_header, encoding=encoding).records
    ]
    if rows and rows[0].fields.keys() >= {"step", "label"}:
        if all(row.fields["step"].isdecimal() for row in rows):
            raise UserError(f"{path}: the column `step` holds only numbers. Give that name to the steps' text.")
        traces = groupby(_filled_down(rows), lambda row: [*map(row.fields.get, _OF_A_TRACE)])
        return [_joined_steps([*steps]) for _, steps in traces]
    return list(map(_with_lists, rows))


def _is_header(cells: Sequence[str]) -> bool:
    headings = {cell.lower() for cell in cells}
    return bool(headings & {"step", "steps", "completions"} and headings & {"question", "prompt", "problem"})


def _with_lists(row: Record) -> Record:
    cells = {heading: cell for heading, cell in row.fields.items() if cell}
    lists = {heading: structure_in(cells[heading], row.where) for heading in _LISTS if heading in cells}
    lines = {heading: value.split("\n") for heading, value in lists.items() if isinstance(value, str)}
    return Record(cells | lists | lines, row.where)


def _filled_down(rows: list[Record]) -> Iterator[Record]:
    """A row may leave its id, question, context or document empty, for the one above. A new question starts afresh."""
    above: dict[str, Any] = {}
    for row in rows:
        own = {heading: row.fields[heading] for heading in _OF_A_TRACE if row.fields.get(heading)}
        above = own if own.get("question") not in (None, above.get("question")) else above | own
        yield Record(row.fields | above, row.where)


def _joined_steps(rows: list[Record]) -> Record:
    if empty := [row.where for row in rows if not row.fields["step"]]:
        raise UserError(f"{empty[0]}: the step is empty. Fill it in, or remove the row.")
    for before, row in pairwise(rows):
        if not row.fields.get("id") and before.fields["step"].lower().startswith("answer:"):
            raise UserError(f"{row.where}: a second trace of this question seems to start. Give each its own `id`.")
    if len({row.fields.get("outcome", "").lower() for row in rows} - {""}) > 1:
        raise UserError(f"{rows[0].where}: this trace's rows give different outcomes. Keep one.")
    by_step = {key: [row.fields.get(heading) or None for row in rows] for heading, key in _OF_A_STEP.items()}
    lists = {key: values for key, values in by_step.items() if key == "labels" or any(values)}
    others = {k: cell for row in reversed(rows) for k, cell in row.fields.items() if cell and k not in _OF_A_STEP}
    return Record(_with_lists(Record(others, rows[0].where)).fields | lists, rows[0].where)


def blind_sheet(traces: Sequence[LabelledTrace], size: int, seed: int) -> str:
    """CSV of one random step from each of `size` random traces, with no label, score, outcome or author."""
    rng, rows = Random(seed), []
    usable = [item for item in traces if item.trace.steps]
    for item in rng.sample(usable, min(size, len(usable))):
        query, steps = item.trace.query, item.trace.steps
        index = rng.randrange(len(steps))
        rows.append([_code(item, index), query.context, query.asked, "\n".join(steps[:index]), steps[index], "", ""])
    return table_text(_BLIND_HEADER, rows)


def read_sheet(path: str | Path, traces: Sequence[LabelledTrace], encoding: str = "utf-8") -> list[LabelledTrace]:
    """A trace for each marked step, which ends there. `about["was"]` is the label that the file gave that step."""
    steps = {_code(item, index): (item, index) for item in traces for index in range(len(item.labels))}
    marked: dict[str, LabelledTrace] = {}
    for record in read_table(path, lambda cells: "item" in map(str.lower, cells), encoding=encoding).records:
        cells = {heading.lower().partition(" (")[0]: cell.lower() for heading, cell in record.fields.items()}
        if not cells.keys() >= {"item", "verdict"}:
            raise UserError(f"{path}: the columns 'item' and 'verdict' are needed. Restore their headings.")
        code, word = cells["item"], cells["verdict"]
        if code not in steps or code in marked:
            problem = "stands twice. Keep one" if code in marked else "is in none of these traces. Give the sheet's own"
            raise UserError(f"{record.where}: the item '{code}' {problem}.")
        if word not in TRUTHS:
            raise UserError(f"{record.where}: the verdict is '{word}'. Write right or wrong, or leave it empty.")
        item, index = steps[code]
        trace, unknown = replace(item.trace, steps=item.trace.steps[: index + 1]), (None,) * index
        about = {**item.about, "was": item.labels[index]}
        marked[code] = LabelledTrace(trace, (*unknown, TRUTHS[word]), (*unknown, None), id=item.id, about=about)
    if not (judged := [item for item in marked.values() if item.labels[-1] is not None]):
        raise UserError(f"{path}: no step has a verdict yet. Write right or wrong in that column.")
    return judged


def _code(item: LabelledTrace, index: int) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    step = item.id, item.trace.query.question, item.trace.steps[: index + 1]
    return f"s{sha256(ascii(step).encode()).hexdigest()[:10]}"
