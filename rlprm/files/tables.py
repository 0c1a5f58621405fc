"""Spreadsheets as people save them: CSV and its relatives, and Excel workbooks.

A file is first read as grids of text. The header is then found in a grid, and the rows under it become records.
"""

import csv
import io
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any
from warnings import catch_warnings
from zipfile import ZipFile

from rlprm.errors import UserError, suggest
from rlprm.files.records import Record, checked_record
from rlprm.files.text import read_bytes, read_text, reading_as

logger = logging.getLogger(__name__)

WORKBOOKS = (".xlsx", ".xlsm")
TABLES = (".csv", ".tsv", *WORKBOOKS)
WORKBOOK_BYTES = 2_000_000_000  # unpacked

_TOP_ROWS = 50  # in which the delimiter and the header are looked for
_DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_LONE_HEADINGS = ("question", "prompt")  # a file that starts so has one column, whatever its cells hold
_FORMULA_STARTS = tuple("=+-@\t\r'")
_KEPT_AS_TEXT = re.compile(r'^="([^"]*)"$')  # how exports keep Excel from turning 007 into 7
_LITERAL = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].')  # the parts of a number format that do not shape its digits

NumberedRows = list[tuple[int, list[str]]]
IsHeader = Callable[[Sequence[str]], bool]


class TypedCell(str):
    """The text of a cell that the file itself marks as a number or a date, so that no locale applies to it."""


@dataclass(frozen=True)
class Table:
    records: list[Record]
    """Their fields are text, and stripped."""
    titles: list[str]
    """The lines above the header."""
    delimiter: str | None


@dataclass(frozen=True)
class Grid:
    """A sheet's cells, before anything is known of its headings."""

    place: str
    """For messages, with a row's number to follow: "f.csv, line"."""
    rows: NumberedRows
    delimiter: str | None = None
    """None in a workbook."""

    def known_header(self, is_header: IsHeader) -> int | None:
        return next((number for number, cells in self.rows[:_TOP_ROWS] if is_header(cells)), None)

    def table(self, is_header: IsHeader) -> Table:
        """Without its empty rows and its left margin."""
        if not (rows := [(number, cells) for number, cells in self.rows if any(cells)]):
            return Table([], [], self.delimiter)
        margin = min(next(place for place, cell in enumerate(cells) if cell) for _, cells in rows)
        rows = [(number, cells[margin:]) for number, cells in rows]
        # A title fills only its first cell. A header may leave that one empty, over a column of row names.
        start = self.known_header(is_header) or next((number for number, cells in rows if any(cells[1:])), 0)
        titles = [[*filter(None, cells)] for number, cells in rows if number < start]
        (start, header), *body = rows[len(titles) :]
        where = f"{self.place} {start}"
        if repeated := [name for name, count in Counter(_words(header)).items() if count > 1]:
            raise UserError(f"{where}: two columns are called '{repeated[0]}'. Rename one.")
        if any(not name and any(any(cells[n : n + 1]) for _, cells in body) for n, name in enumerate(header) if n):
            logger.warning("%s: a column has no heading. If the headings take two rows, join them.", where)
        if any(len(cells) > 1 for cells in titles):
            logger.warning("%s is taken for the header, and the %d row(s) above for titles.", where, len(titles))
        return Table(self._records(header, body), list(map(" ".join, titles)), self.delimiter)

    def _records(self, header: list[str], body: NumberedRows) -> list[Record]:
        advice = "If a cell holds the delimiter, put it in quotes."
        if self.delimiter and len(widths := {len(cells): number for number, cells in reversed(body)}) > 1:
            widest, narrowest = widths[max(widths)], widths[min(widths)]
            logger.warning("%s %d has more cells than line %d. %s", self.place, widest, narrowest, advice)
        records, headings = [], _words(header)
        for number, cells in body:
            where = f"{self.place} {number}"
            if _words(cells) == headings:
                logger.warning("%s repeats the header, and is left out.", where)
            elif self.delimiter and any(cells[len(header) :]):
                raise UserError(f"{where}: there are {len(cells)} cells under {len(header)} headings. {advice}")
            else:
                named = enumerate(zip_longest(header, cells, fillvalue=""), start=1)
                fields = {name or f"column {n}": cell for n, (name, cell) in named if name or cell}
                records.append(checked_record(fields, where))
        return records


def read_table(
    path: str | Path, is_header: IsHeader = lambda _: False, sheet: str | None = None, encoding: str | None = None
) -> Table:
    """From a workbook, it reads the named sheet, or else the only one with a header that `is_header` knows."""
    grids = read_grids(path, encoding)
    if sheet is None:
        filled = [name for name, grid in grids.items() if any(any(cells) for _, cells in grid.rows)] or [*grids][:1]
        fitting = [name for name in filled if grids[name].known_header(is_header)] or filled
        if len(fitting) != 1:
            raise UserError(f"{path}: the workbook has several sheets. Set `sheet` to one of: {', '.join(fitting)}.")
        sheet = fitting[0]
        if others := [name for name in filled if name != sheet]:
            logger.warning("%s: the sheet '%s' is read, and not: %s.", path, sheet, ", ".join(others))
    elif sheet not in grids:
        remedy = suggest(sheet, grids) if Path(path).suffix.lower() in WORKBOOKS else "Leave out `sheet`."
        raise UserError(f"{path}: there is no sheet '{sheet}'. {remedy}")
    return grids[sheet].table(is_header)


def read_grids(path: str | Path, encoding: str | None = None) -> dict[str, Grid]:
    """By the name of their sheet. Hidden rows and sheets are read like any other."""
    if Path(path).suffix.lower() in WORKBOOKS:
        return _read_workbook(path)
    text = read_text(path, encoding)
    if text[:4].lower() == "sep=" and text[5:6] == "\n":  # Excel's hint
        text, delimiter = text[5:], text[4]
    else:
        delimiter = "\t" if Path(path).suffix.lower() == ".tsv" and "\t" in text else _delimiter(text)
    return {"": Grid(f"{path}, line", _delimited_rows(text, delimiter, path), delimiter)}


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """CSV in which text that a spreadsheet would run as a formula has an apostrophe before it."""
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(map(_defused, row) for row in chain([header], rows))
    return stream.getvalue()


def as_written(cell: str) -> str:
    """A cell of `table_text`, without the apostrophe that it may have gained."""
    return cell.removeprefix("'")


def _defused(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_STARTS) else cell


def _words(cells: list[str]) -> list[str]:
    return [cell.lower() for cell in cells if cell]


def _stripped(cell: str) -> str:
    """Without the spaces, seen or unseen, that pasting leaves at its ends."""
    return cell.strip().strip("\ufeff\u200b").strip()


def _delimiter(text: str) -> str:
    """The one that gives the most rows the same number of cells. `csv.Sniffer` is misled by titles above a header."""

    def regularity(delimiter: str) -> tuple[float, int]:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        widths = Counter(map(len, islice(filter(None, reader), _TOP_ROWS)))
        return max(((count / widths.total(), width) for width, count in widths.items() if width > 1), default=(0, 0))

    if _stripped(text.lstrip().partition("\n")[0]).strip('"').lower() in _LONE_HEADINGS:
        return _NO_DELIMITER
    best = max(_DELIMITERS, key=regularity)
    share, width = regularity(best)
    is_one_column = share <= 0.5 and width < 3 and best not in text.lstrip().partition("\n")[0]
    return _NO_DELIMITER if is_one_column else best


def _delimited_rows(text: str, delimiter: str, path: str | Path) -> NumberedRows:
    """Where the standard's reading fails, two common departures from it are tried."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # a row's size is checked where it can be named
    tabs = {line.count("\t") for line in text.split("\n") if line.strip()}
    # Many TSV files know no quoting, and there a quote that opens a cell would swallow the rows below.
    unquoted = delimiter == "\t" and len(tabs) == 1 and _parse(text, delimiter, path, csv.QUOTE_NONE)
    try:
        rows = _parse(text, delimiter, path)
    except UserError:
        return unquoted or _parse(re.sub(rf'" +(?={re.escape(delimiter)}|\n|\Z)', '"', text), delimiter, path)
    return unquoted if unquoted and len(unquoted) != len(rows) else rows


def _parse(text: str, delimiter: str, path: str | Path, quoting: Any = csv.QUOTE_MINIMAL) -> NumberedRows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, [_KEPT_AS_TEXT.sub(r"\1", _stripped(cell)) for cell in cells]))
            line = reader.line_num + 1
    except csv.Error as error:
        remedy = "Close each quote, and double any inside a cell."
        raise UserError(f"{path}, line {line}: not valid CSV ({error}). {remedy}") from None
    return rows


def _read_workbook(path: str | Path) -> dict[str, Grid]:
    """openpyxl, unlike faster readers, gives the number formats that tell 12.5% from 0.125, and 007 from 7."""
    from openpyxl import load_workbook

    data = io.BytesIO(read_bytes(path))
    # It warns of styles and extensions that it would lose in saving.
    with reading_as("a workbook", path, "Save it as .xlsx, with no password."), catch_warnings(action="ignore"):
        if sum(member.file_size for member in ZipFile(data).infolist()) > WORKBOOK_BYTES:
            raise UserError(f"{path}: it unpacks to over {WORKBOOK_BYTES:,} bytes. Export the sheet as CSV.")
        book = load_workbook(data, keep_links=False)
        if formulas := [cell for sheet in book for cell in sheet._cells.values() if cell.data_type == "f"]:
            book = load_workbook(data, keep_links=False, data_only=True)
    places = {sheet.title: f"{path}, sheet '{sheet.title}', row" for sheet in book}
    for cell in formulas:
        if (result := book[cell.parent.title][cell.coordinate]).value is None and result.data_type == "n":
            raise UserError(
                f"{places[cell.parent.title]} {cell.row}: the formula in {cell.coordinate} has no saved result. "
                "Open the file in a spreadsheet, and save it."
            )
    return {name: Grid(place, _sheet_rows(book[name])) for name, place in places.items()}


def _sheet_rows(sheet: Any) -> NumberedRows:
    rows: dict[int, dict[int, str]] = defaultdict(dict)
    for cell in sheet._cells.values():  # `iter_rows` makes every cell up to the farthest formatted one, maybe a billion
        if cell.value is not None:
            rows[cell.row][cell.column] = _cell_text(cell.value, cell.number_format.partition(";")[0])
    for merged in sheet.merged_cells.ranges:  # a cell that spans rows belongs to each that has cells of its own
        text = rows.get(merged.min_row, {}).get(merged.min_col, "")
        for number in filter(rows.__contains__, range(merged.min_row, merged.max_row + 1)):
            rows[number][merged.min_col] = text
    return [(number, [row.get(n, "") for n in range(1, max(row) + 1)]) for number, row in sorted(rows.items())]


def _cell_text(value: Any, number_format: str) -> str:
    """A number has all 15 digits that Excel keeps, however few its format shows."""
    if isinstance(value, str):
        return _stripped(re.sub(r"(?:_x000D_|\r)\n?", "\n", value))
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return TypedCell(value.date() if isinstance(value, datetime) and value.time() == time() else value)
    number, shape = Decimal(value if isinstance(value, int) else f"{value:.15g}"), _LITERAL.sub("", number_format)
    digits = f"{(number * 100 if '%' in shape else number).normalize():f}"
    mask = number_format.replace("\\", "")
    if re.fullmatch(r"0[-0 ]*", mask) and digits.isdecimal() and len(digits) <= mask.count("0"):  # a code
        return TypedCell(mask.replace("0", "{}").format(*digits.zfill(mask.count("0"))))
    return TypedCell(digits + "%" * ("%" in number_format))
