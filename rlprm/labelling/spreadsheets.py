"""Step labels in spreadsheets: a row for each step or each trace, or a blind sheet for analysts to mark."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import groupby, pairwise
from pathlib import Path
from random import Random
from typing import Any

from rlprm.errors import UserError
from rlprm.files.records import Record, structure_in
from rlprm.files.tables import read_table, table_text
from rlprm.tasks.readers.columns import TRUTHS
from rlprm.types import LabelledTrace

_LISTS = ("steps", "completions", "labels", "options", "soft", "errors", "critiques", "model_output_steps")
_OF_A_STEP = {"step": "steps", "label": "labels", "error": "errors", "critique": "critiques"}
_OF_A_TRACE = ("id", "question", "context", "document")
_BLIND_HEADER = ("item", "context", "question", "earlier steps", "step", "verdict (right or wrong)", "note")


def read_label_rows(path: str | Path, encoding: str | None) -> list[Record]:
    """As the rows of a JSON Lines file would be."""
    rows = [
        Record({heading.lower(): str(cell) for heading, cell in each.fields.items()}, each.where)
        for each in read_table(path, _is_header, encoding=encoding).records
    ]
    if rows and rows[0].fields.keys() >= {"step", "label"}:
        if all(row.fields["step"].isdecimal() for row in rows):
            raise UserError(f"{path}: the column `step` holds only numbers. Give that name to the steps' text.")
        return [_trace([*steps]) for _, steps in groupby(_filled_down(rows), _trace_of)]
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


def _trace_of(row: Record) -> list[str | None]:
    return [row.fields.get(heading) for heading in _OF_A_TRACE]


def _trace(rows: list[Record]) -> Record:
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
    marked: dict[str, LabelledTrace | None] = {}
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
        marked[code] = None if TRUTHS[word] is None else _marked(*steps[code], bool(TRUTHS[word]))
    if not any(marked.values()):
        raise UserError(f"{path}: no step has a verdict yet. Write right or wrong in that column.")
    return list(filter(None, marked.values()))


def _marked(item: LabelledTrace, index: int, label: bool) -> LabelledTrace:
    trace, unknown = replace(item.trace, steps=item.trace.steps[: index + 1]), (None,) * index
    about = {**item.about, "was": item.labels[index]}
    return LabelledTrace(trace, (*unknown, label), (*unknown, None), id=item.id, about=about)


def _code(item: LabelledTrace, index: int) -> str:
    """It starts with a letter, so that no spreadsheet takes it for a number."""
    step = item.id, item.trace.query.question, item.trace.steps[: index + 1]
    return f"s{sha256(ascii(step).encode()).hexdigest()[:10]}"
