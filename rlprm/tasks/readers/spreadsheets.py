"""From a spreadsheet's rows, in which all is text, to plain rows."""

import re
from dataclasses import replace
from string import ascii_uppercase
from typing import Any

from rlprm.errors import UserError
from rlprm.files.numbers import DecimalMark, with_plain_numbers
from rlprm.files.records import Record, structure_in
from rlprm.files.tables import Table
from rlprm.tasks.readers.columns import ColumnMap, check_unambiguous, mapped, names_of, normalise

_OPTION_HEADING = re.compile(r"(?:option_?|choice_?|answer_)?([a-j])")
_LETTERED_LINE = re.compile(r"\(?([A-Za-z])[.):]\s+(.+)")
_FAILED_FORMULAS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!"}
_FOOTERS = ("total", "totals", "grand total", "sum", "average")


def plain_rows(table: Table, columns: ColumnMap, decimal: DecimalMark | None) -> list[Record]:
    if not (written := [Record(mapped(each.fields, columns, each.where), each.where) for each in table.records]):
        return []
    roles = _ColumnRoles(written, may_have_options="options" not in columns)
    roles.refuse_totals(written[-1])
    free = list(map(roles.without_chosen_option, written))
    respelt = with_plain_numbers(replace(table, records=free), roles.exact, roles.words, decimal)
    return list(map(roles.plain_row, respelt, written))


class _ColumnRoles:
    """What each column holds, by its heading."""

    def __init__(self, records: list[Record], may_have_options: bool) -> None:
        self._headings = [*records[0].fields]
        self._questions, self._answers, self._choices = map(self._playing, ("question", "answer", "options"))
        for role, found in {"question": self._questions, "answer": self._answers}.items():
            check_unambiguous(found, role, records[0].where)
        self._options = self._option_columns(records) if may_have_options and not self._choices else {}
        self._documents = (self._playing("document") or self._named("source_document"))[:1]
        self._texts = [*self._questions, *self._answers, *self._named("prompt")]
        self._lists, self._objects = self._playing("steps", "answer_aliases"), self._playing("truth", "gold_calls")
        self.exact = [*self._answers, *self._options]
        self.words = [*self._playing("id", "question", "context", "steps"), *self._documents]

    def refuse_totals(self, record: Record) -> None:
        """Beside a question in words, "sum" in the first column is only the question's kind."""
        asked = [record.fields.get(heading, "") for heading in self._questions]
        labels = asked if any(map(str.isalpha, "".join(asked))) else [record.fields.get(self._headings[0], "")]
        if any(cell.lower().rstrip(":") in _FOOTERS for cell in labels):
            raise UserError(f"{record.where}: this looks like a row of totals, and not a question. Remove it.")

    def without_chosen_option(self, record: Record) -> Record:
        """Options in one cell are not respelt, so neither is their answer."""
        has_options = any(record.fields[heading] for heading in self._choices)
        return Record(record.fields | dict.fromkeys(self._answers if has_options else (), ""), record.where)

    def plain_row(self, record: Record, written: Record) -> Record:
        answers = {heading: record.fields[heading] or written.fields[heading] for heading in self._answers}
        cells, where = record.fields | answers, record.where
        if failed := _FAILED_FORMULAS.intersection(cells[heading] for heading in [*self.exact, *self.words]):
            raise UserError(f"{where}: a cell holds the error {failed.pop()}. Correct its formula, or remove the row.")
        row: dict[str, Any] = {"document" if k in self._documents else k: str(cell) for k, cell in cells.items()}
        row |= {heading: structure_in(row[heading], where, of_text=True) for heading in self._texts}
        row |= {heading: structure_in(row[heading], where) for heading in self._objects}
        row |= {heading: _items(row[heading], where) for heading in self._lists}
        row |= {heading: _options(_items(row[heading], where), where) for heading in self._choices}
        if lettered := {letter: text for heading, letter in self._options.items() if (text := row.pop(heading))}:
            row["options"] = lettered
        for options in filter(None, [lettered, *(row[heading] for heading in self._choices)]):
            row |= {heading: _as_place(row[heading], options) for heading in self._answers}
        return Record(row, where)

    def _playing(self, *roles: str) -> list[str]:
        """A role's own name leaves its synonyms free to be other columns."""
        return [heading for role in roles for heading in self._named(role) or self._named(*names_of(role))]

    def _named(self, *names: str) -> list[str]:
        return [heading for heading in self._headings if normalise(heading) in names]

    def _option_columns(self, records: list[Record]) -> dict[str, str]:
        """Each one's letter, if there are at least two and they run on from A. A bare `a` may be a quantity."""
        found = {heading: _OPTION_HEADING.fullmatch(normalise(heading)) for heading in self._headings}
        letters = {heading: match[1].upper() for heading, match in found.items() if match}
        if "a" in letters and not all(each.fields[h].isalpha() for each in records for h in self._answers):
            return {}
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


def _as_place(answer: Any, options: Any) -> Any:
    """A digit that is no option's text counts the options, and is refused as a number in JSON would be."""
    texts = map(str, options.values() if isinstance(options, dict) else options)
    return int(answer) if answer in [*"0123456789"] and answer not in texts else answer
