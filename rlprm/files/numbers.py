"""What the cells of a financial table hold."""

import logging
import re
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Literal

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.files.tables import Table, Typed

CURRENCY = re.compile(r"\(?[A-Z]{0,2}[$€£¥₹]")
"""A sign that is typeset apart from its figure, as `CLOSING` is."""
CLOSING = re.compile(r"\)%?|%\)?")
YEAR = re.compile(r"(?<![\d.,$])(?:19|20)\d\d(?!\d|[.,]\d)")
UNIT_NOTE = re.compile(
    r"(?=.{0,120}$).*(?:\bin|[$€£]) ?(?:\w+ )?(?:thousands|millions|billions|'?000s?)\b.*(?<!\.)", re.I
)

_SIGNS = r"(?:[-+(\u2212\u2013 ]|[A-Z]{0,2}[$€£¥₹])*"
_FIGURE = re.compile(rf"{_SIGNS}(?:\.?\d+(?:[.,' ]\d+)*(?:[mkx]|bn)?|[-\u2012-\u2015]+)[ )%€*]*(?:\^\S+)?")
_HEADING_NUMBER = re.compile(r"(?:19|20)\d\d[*]*(?:\^\S+)?|\D*000\)?")


def is_figure(cell: str) -> bool:
    """A number with its signs, or the dash that stands for none."""
    return bool(_FIGURE.fullmatch(cell))


def is_amount(cell: str) -> bool:
    """A figure that is no year or unit, and so belongs in a table's body."""
    return is_figure(cell) and not _HEADING_NUMBER.fullmatch(cell)


logger = logging.getLogger(__name__)

DecimalMark = Literal[".", ","]

_SPACES = "'’ \u00a0\u2009\u202f"  # noqa: RUF001
_AMOUNT = re.compile(
    rf"((?:[-+(\u2212$€£¥₹]|[A-Z]{{3}}\s|\s){{0,4}})(\d(?:[\d.,{_SPACES}]{{0,60}}\d)?)"
    r"((?:[eE][-+]?\d+)?(?:[\s%)€$£][^\d\s]{0,12}|-)?)"
)
_SPELLINGS = {
    ".": re.compile(rf"([1-9]\d{{0,2}}(?:[,{_SPACES}]\d{{3}})+|[1-9]\d?(?:,\d\d)+,\d{{3}}|\d+)(?:\.(\d+))?"),
    ",": re.compile(rf"([1-9]\d{{0,2}}(?:[.{_SPACES}]\d{{3}})+|\d+)(?:,(\d+))?"),
}
_LIST = re.compile(r"\d,\d+,\d|[(\[{]-?\d+,-?\d+[)\]}]")
_PAIR = re.compile(r"[-+(\u2212]*\d+,(?:0|[1-9]\d*)\)?")
_REMEDY = "Set `decimal` to '.' or ',' (--decimal on the command line)."


def with_plain_numbers(
    table: Table, exact: Collection[str] = (), text: Collection[str] = (), mark: DecimalMark | None = None
) -> list[Record]:
    """Columns that hold nothing but numbers are respelt, unless they are `text`.

    The `exact` columns are respelt cell by cell, and a number there that can be read in two ways is an error.
    """
    headings = dict.fromkeys(heading for record in table.records for heading in record.fields)
    numeric = [name for name in headings if name not in {*exact, *text} and _is_numeric(table, name)]
    is_guess = mark is None and table.delimiter != ";"
    mark = mark or _decimal_mark(table, exact, numeric)
    if mark is None:
        return table.records
    if is_guess and mark == ",":
        numeric = [name for name in numeric if not any(_doubtful(table, [name]))]
    # Among decimal commas, a column of nothing but the likes of 4.100 may well be of sections.
    telling = (name for name in numeric if mark == "." or _witnesses(table, [name]))
    respelt = {*exact, *(name for name in telling if _is_numeric(table, name, mark))}
    return [
        Record({k: _readings(cell).get(mark, cell) if k in respelt else cell for k, cell in r.fields.items()}, r.where)
        for r in table.records
    ]


def _readings(cell: str) -> dict[str, str]:
    """Its plain spelling, under each decimal mark that suits it."""
    if isinstance(cell, Typed) or cell.isdecimal():
        return dict.fromkeys(_SPELLINGS, str(cell))
    if not (amount := _AMOUNT.fullmatch(cell)):
        return {}
    before, digits, after = amount.groups()
    before, after = ("-" + before, "") if after == "-" else (before, after)  # as ledgers write it
    after = re.sub(r"^\s%", "%", after)
    found = {mark: spelling.fullmatch(digits) for mark, spelling in _SPELLINGS.items()}
    return {
        mark: before + re.sub(r"\D", "", parts[1]) + (f".{parts[2]}" if parts[2] else "") + after
        for mark, parts in found.items()
        if parts
    }


def _cells(table: Table, columns: Collection[str]) -> Iterator[tuple[str, str]]:
    """Those that are filled, each with its place."""
    return ((cell, each.where) for each in table.records for name in columns if (cell := each.fields.get(name)))


def _is_numeric(table: Table, column: str, mark: str | None = None) -> bool:
    return all(mark in _readings(cell) if mark else _readings(cell) for cell, _ in _cells(table, [column]))


def _witnesses(table: Table, columns: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each decimal mark, the first cell that suits no other."""
    found: dict[str, tuple[str, str]] = {}
    for cell, where in _cells(table, columns):
        if len(readings := _readings(cell)) == 1:
            found.setdefault(next(iter(readings)), (cell, where))
    return found


def _doubtful(table: Table, columns: Collection[str]) -> Iterator[tuple[str, str]]:
    """The cells that have another value under each mark, as 1,250 has."""
    return ((cell, where) for cell, where in _cells(table, columns) if len(set(_readings(cell).values())) > 1)


def _decimal_mark(table: Table, exact: Collection[str], numeric: Collection[str]) -> DecimalMark | None:
    """None if the table does not tell, and no exact cell depends on it."""
    witnesses = own = _witnesses(table, exact)
    if len(own) > 1:
        (point, there), (comma, here) = own["."], own[","]
        raise UserError(f"{here}: '{comma}' has a decimal comma, but '{point}' ({there}) has a point. {_REMEDY}")
    if not own and table.delimiter not in (",", None):
        witnesses = _witnesses(table, numeric)
    if [*witnesses] == [","]:
        if table.delimiter != ";":  # which says so itself
            cell, where = witnesses[","]
            lists = (
                (cell, at) for cell, at in _cells(table, exact) if _LIST.search(cell) and "." not in _readings(cell)
            )
            _refuse_to_decide(chain(_doubtful(table, exact), lists), witnesses[","])
            _refuse_pairs(table, exact)
            logger.warning(
                "%s: '%s' is taken to have a decimal comma. If it has not, set `decimal` to '.'.", where, cell
            )
        return ","
    if [*witnesses] == ["."] or table.delimiter in (",", None):
        if table.delimiter == ";" and not own:
            _refuse_to_decide(_doubtful(table, exact), witnesses["."])
        return "."
    for cell, where in _doubtful(table, exact):
        if table.delimiter == ";" or "," in cell:
            raise UserError(f"{where}: '{cell}' could be {_either(cell)}. {_REMEDY}")
    return "." if exact else None


def _refuse_to_decide(doubtful: Iterator[tuple[str, str]], witness: tuple[str, str]) -> None:
    """A cell that goes against its file's delimiter may be no number: 2,3 may be two roots, and 3.2 a section."""
    for cell, where in doubtful:
        other = "" if (cell, where) == witness else f", and '{witness[0]}' ({witness[1]}) does not settle it"
        raise UserError(f"{where}: '{cell}' could be {_either(cell)}{other}. {_REMEDY}")


def _refuse_pairs(table: Table, exact: Collection[str]) -> None:
    """2,3 may be two roots, unless a cell such as 2,05 or 2,3 % shows that the table has decimal commas."""
    commas = [(cell, where) for cell, where in _cells(table, exact) if [*_readings(cell)] == [","]]
    if commas and all(_PAIR.fullmatch(cell) for cell, _ in commas):
        cell, where = commas[0]
        raise UserError(f"{where}: '{cell}' could be {_readings(cell)[',']} or a list of numbers. {_REMEDY}")


def _either(cell: str) -> str:
    readings = _readings(cell)
    return f"{readings['.']} or {readings[',']}" if len(readings) > 1 else "a list of numbers"
