"""Step labels in a spreadsheet: a row for each step, or a row for each trace with lists in its cells."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.files.tables import read_table, structure_in

_LISTS = ("steps", "completions", "labels", "options", "soft", "errors", "critiques", "model_output_steps")
_OF_A_STEP = {"step": "steps", "label": "labels", "error": "errors", "critique": "critiques"}
_OF_A_TRACE = ("id", "question", "context", "document")


def read_label_rows(path: str | Path) -> list[Record]:
    """As the rows of a JSON Lines file would be."""
    rows = [
        Record({heading.lower(): str(cell) for heading, cell in each.fields.items()}, each.where)
        for each in read_table(path, _is_header).records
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
