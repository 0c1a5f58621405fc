"""Numbers in tables: telling them from words, and spelling them one way (1.234,5 and 1,234.5 become 1234.5)."""

import logging
import re
from collections.abc import Collection, Iterator
from typing import Literal

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.files.tables import Table, TypedCell

logger = logging.getLogger(__name__)

DecimalMark = Literal[".", ","]
_Cell = tuple[str, str]
"""Its text and its place."""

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


def is_figure(cell: str) -> bool:
    """A number with its signs, or the dash that stands for none."""
    return bool(_FIGURE.fullmatch(cell))


def is_amount(cell: str) -> bool:
    """A figure that is no year or unit, and so belongs in a table's body."""
    return is_figure(cell) and not _HEADING_NUMBER.fullmatch(cell)


def with_plain_numbers(
    table: Table, exact: Collection[str] = (), text: Collection[str] = (), mark: DecimalMark | None = None
) -> list[Record]:
    """Columns that hold nothing but numbers are respelt, unless they are `text`.

    The `exact` columns are respelt cell by cell, and a number there that can be read in two ways is an error.
    """
    headings = dict.fromkeys(heading for record in table.records for heading in record.fields)
    numeric = [name for name in headings if name not in {*exact, *text} and _is_numeric(table, name)]
    is_guess = mark is None and table.delimiter != ";"
    if not (mark := mark or _decimal_mark(table, exact, numeric)):
        return table.records
    if is_guess and mark == ",":
        numeric = [name for name in numeric if not _ambiguous(table, [name])]
    # Among decimal commas, a column of nothing but the likes of 4.100 may well be of sections.
    telling = (name for name in numeric if mark == "." or _witnesses(table, [name]))
    respelt = {*exact, *(name for name in telling if _is_numeric(table, name, mark))}
    return [
        Record({k: _readings(cell).get(mark, cell) if k in respelt else cell for k, cell in r.fields.items()}, r.where)
        for r in table.records
    ]


def _readings(cell: str) -> dict[str, str]:
    """Its plain spelling, under each decimal mark that suits it."""
    if isinstance(cell, TypedCell) or cell.isdecimal():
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


def _cells(table: Table, columns: Collection[str]) -> Iterator[_Cell]:
    """Those that are filled, each with its place."""
    return ((cell, each.where) for each in table.records for name in columns if (cell := each.fields.get(name)))


def _is_numeric(table: Table, column: str, mark: str | None = None) -> bool:
    return all(mark in _readings(cell) if mark else _readings(cell) for cell, _ in _cells(table, [column]))


def _witnesses(table: Table, columns: Collection[str]) -> dict[str, _Cell]:
    """For each decimal mark, the first cell that suits no other."""
    found: dict[str, _Cell] = {}
    for cell, where in _cells(table, columns):
        if len(readings := _readings(cell)) == 1:
            found.setdefault(next(iter(readings)), (cell, where))
    return found


def _ambiguous(table: Table, columns: Collection[str]) -> list[_Cell]:
    """The cells that have another value under each mark, as 1,250 has."""
    return [(cell, where) for cell, where in _cells(table, columns) if len(set(_readings(cell).values())) > 1]


def _decimal_mark(table: Table, exact: Collection[str], numeric: Collection[str]) -> DecimalMark | None:
    """None if the table does not tell, and no exact cell depends on it.

    A witness that goes against its file's delimiter may be no number: 2,3 may be two roots, and 3.2 a section.
    """
    witnesses = own = _witnesses(table, exact)
    if len(own) > 1:
        (point, there), (comma, here) = own["."], own[","]
        raise UserError(f"{here}: '{comma}' has a decimal comma, but '{point}' ({there}) has a point. {_REMEDY}")
    if not own and table.delimiter not in (",", None):
        witnesses = _witnesses(table, numeric)
    if [*witnesses] == [","]:
        if table.delimiter != ";":
            _check_decimal_comma(table, exact, witnesses[","])
        return ","
    if [*witnesses] == ["."] or table.delimiter in (",", None):
        if table.delimiter == ";" and not own:
            _refuse_any(_ambiguous(table, exact), witnesses["."])
        return "."
    _refuse_any([(cell, where) for cell, where in _ambiguous(table, exact) if table.delimiter == ";" or "," in cell])
    return "." if exact else None


def _check_decimal_comma(table: Table, exact: Collection[str], witness: _Cell) -> None:
    """It is accepted if no other cell depends on it, and a cell such as 2,05 or 2,3 % cannot be a pair of numbers."""
    lists = [(cell, where) for cell, where in _cells(table, exact) if _LIST.search(cell) and "." not in _readings(cell)]
    _refuse_any(_ambiguous(table, exact) + lists, witness)
    commas = [(cell, where) for cell, where in _cells(table, exact) if [*_readings(cell)] == [","]]
    if all(_PAIR.fullmatch(cell) for cell, _ in commas):
        _refuse_any(commas)
    logger.warning("%s: '%s' is taken to have a decimal comma. If it has not, set `decimal` to '.'.", *witness[::-1])


def _refuse_any(cells: list[_Cell], witness: _Cell | None = None) -> None:
    for cell, where in cells:
        either = " or ".join([*_readings(cell).values(), "a list of numbers"][:2])
        other = f", and '{witness[0]}' ({witness[1]}) does not settle it" if witness and witness != cells[0] else ""
        raise UserError(f"{where}: '{cell}' could be {either}{other}. {_REMEDY}")
