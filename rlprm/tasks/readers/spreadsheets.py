"""From a spreadsheet's rows, in which all is text, to plain rows."""

import re
from collections.abc import Collection
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from rlprm.errors import UserError
from rlprm.files.cells import structure_in
from rlprm.files.numbers import DecimalMark, with_plain_numbers
from rlprm.files.records import Record
from rlprm.files.tables import Table, read_table
from rlprm.tasks.readers.columns import ColumnMap, has_headings, mapped, names_of, normalise

_OPTION_HEADING = re.compile(r"(?:option_?|choice_?|answer_)?([a-j])")
_LETTERED_LINE = re.compile(r"\(?([A-Za-z])[.):]\s+(.+)")
_FAILED_FORMULAS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!"}
_FOOTERS = ("total", "totals", "grand total", "sum", "average")
_DOCUMENT_HEADINGS = ("document", "source_document")


def read_spreadsheet(path: Path, columns: ColumnMap, sheet: str | None, decimal: DecimalMark | None) -> list[Record]:
    table = read_table(path, lambda cells: has_headings(cells, columns), sheet)
    records = [Record(mapped(each.fields, columns, each.where), each.where) for each in table.records]
    headings = [*records[0].fields] if records else []

    def playing(*roles: str) -> list[str]:
        """A role's own name leaves its synonyms free to be other columns."""
        named = ([h for h in headings if normalise(h) == role] or _named(headings, names_of(role)) for role in roles)
        return [heading for own in named for heading in own]

    answers, options = playing("answer"), {} if playing("options") else _option_columns(headings)
    documents = playing("document") or _named(headings, _DOCUMENT_HEADINGS)
    words = [*playing("id", "question", "context", "steps"), *documents]
    records = with_plain_numbers(Table(records, table.titles, table.delimiter), [*answers, *options], words, decimal)
    texts, lists = [*playing("question"), *answers, *_named(headings, ["prompt"])], playing("steps", "answer_aliases")
    structures, choices = playing("truth", "gold_calls"), playing("options")

    def plain_row(record: Record) -> dict[str, Any]:
        cells, where = record.fields, record.where
        if failed := _FAILED_FORMULAS.intersection(cells[heading] for heading in [*texts, *options]):
            raise UserError(f"{where}: a cell holds the error {failed.pop()}. Correct its formula, or remove the row.")
        if any(cells[heading].lower().rstrip(":") in _FOOTERS for heading in texts[:1]):
            raise UserError(f"{where}: this looks like a row of totals, and not a question. Remove it.")
        row = {"document" if k in documents[:1] else k: str(cell) for k, cell in cells.items() if k not in options}
        row |= {heading: structure_in(cells[heading], where, of_text=True) for heading in texts}
        row |= {heading: structure_in(cells[heading], where) for heading in structures}
        row |= {heading: _items(cells[heading], where) for heading in lists}
        row |= {heading: _options(_items(cells[heading], where), where) for heading in choices}
        lettered = {letter: cells[heading] for heading, letter in options.items() if cells[heading]}
        return row | ({"options": lettered} if lettered else {})

    return [Record(plain_row(record), record.where) for record in records]


def _named(headings: list[str], names: Collection[str]) -> list[str]:
    return [heading for heading in headings if normalise(heading) in names]


def _option_columns(headings: list[str]) -> dict[str, str]:
    """Each one's letter, if there are at least two and they run on from A."""
    letters = {h: found[1].upper() for h in headings if (found := _OPTION_HEADING.fullmatch(normalise(h)))}
    return letters if len(letters) > 1 and sorted(letters.values()) == [*ascii_uppercase[: len(letters)]] else {}


def _items(cell: str, where: str) -> Any:
    """A list in brackets, or else an item a line."""
    found = structure_in(cell, where)
    return [line.strip() for line in cell.split("\n") if line.strip()] if isinstance(found, str) else found


def _options(items: Any, where: str) -> Any:
    if not isinstance(items, list):
        return items
    if len(items) == 1:
        raise UserError(f"{where}: there is only one option. Write one a line, or a column for each: A, B, C.")
    lettered = {found[1].upper(): found[2] for item in items if (found := _LETTERED_LINE.fullmatch(str(item)))}
    return lettered if [*lettered] == [*ascii_uppercase[: len(items)]] else items
