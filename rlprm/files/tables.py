"""A sheet's cells, before anything is known of its headings."""

import ast
import csv
import io
import json
import logging
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from io import BytesIO
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from rlprm.errors import UserError, suggest
from rlprm.files.records import WORKBOOK_BYTES, Record, check_size
from rlprm.files.text import read_bytes, read_text

Rows = list[tuple[int, list[str]]]
"""Each with its number in the file."""


class Typed(str):
    """The text of a cell that the file itself marks as a number or a date, so that no locale applies to it."""


@dataclass(frozen=True)
class Grid:
    place: str
    """For messages, with a row's number to follow: "f.csv, line"."""
    rows: Rows
    delimiter: str | None = None
    """None in a workbook."""


def clean(cell: str) -> str:
    """Without the spaces, seen or unseen, that pasting leaves at its ends."""
    return cell.strip().strip("\ufeff\u200b").strip()


logger = logging.getLogger(__name__)

WORKBOOKS = (".xlsx", ".xlsm")
TABLES = (".csv", ".tsv", *WORKBOOKS)
_TITLE_ROWS = 50

IsHeader = Callable[[Sequence[str]], bool]


@dataclass(frozen=True)
class Table:
    records: list[Record]
    """Their fields are text, and stripped. Empty rows are left out."""
    titles: list[str]
    """The lines above the header."""
    delimiter: str | None


def read_table(path: str | Path, is_header: IsHeader = lambda _: False, sheet: str | None = None) -> Table:
    """Of a workbook: the named sheet, or else the only one with a header that `is_header` knows."""
    grids = read_grids(path)
    if sheet is not None:
        if sheet not in grids:
            remedy = suggest(sheet, grids) if Path(path).suffix.lower() in WORKBOOKS else "Leave out `sheet`."
            raise UserError(f"{path}: there is no sheet '{sheet}'. {remedy}")
        return _table(grids[sheet], is_header)
    filled = [name for name, grid in grids.items() if any(any(cells) for _, cells in grid.rows)] or [*grids][:1]
    fitting = [name for name in filled if _known_header(grids[name], is_header) is not None] or filled
    if len(fitting) != 1:
        raise UserError(f"{path}: the workbook has several sheets. Set `sheet` to one of: {', '.join(fitting)}.")
    if others := [name for name in filled if name not in fitting]:
        logger.warning("%s: the sheet '%s' is read, and not: %s.", path, fitting[0], ", ".join(others))
    return _table(grids[fitting[0]], is_header)


def read_tables(path: str | Path, is_header: IsHeader) -> list[Table]:
    """One for each sheet."""
    return [_table(grid, is_header) for grid in read_grids(path).values()]


def read_grids(path: str | Path) -> dict[str, Grid]:
    """By the name of their sheet."""
    return read_workbook(path) if Path(path).suffix.lower() in WORKBOOKS else {"": read_delimited(path)}


def _known_header(grid: Grid, is_header: IsHeader) -> int | None:
    return next((number for number, cells in grid.rows[:_TITLE_ROWS] if is_header(cells)), None)


def _table(grid: Grid, is_header: IsHeader) -> Table:
    rows = [(number, cells) for number, cells in grid.rows if any(cells)]
    if not rows:
        return Table([], [], grid.delimiter)
    margin = min(next(place for place, cell in enumerate(cells) if cell) for _, cells in rows)
    rows = [(number, cells[margin:]) for number, cells in rows]
    # A title fills only its first cell. A header may leave that one empty, over a column of row names.
    start = _known_header(grid, is_header) or next((number for number, cells in rows if any(cells[1:])), 0)
    titles = [" ".join(filter(None, cells)) for number, cells in rows if number < start]
    (start, header), *body = rows[len(titles) :]
    _check_header(header, body, f"{grid.place} {start}")
    if any(sum(map(bool, cells)) > 1 for _, cells in rows[: len(titles)]):
        logger.warning(
            "%s %d is taken for the header, and the %d row(s) above for titles.", grid.place, start, len(titles)
        )
    if grid.delimiter and len(widths := {len(cells): number for number, cells in reversed(body)}) > 1:
        logger.warning(
            "%s %d has more cells than line %d. If one of them holds the delimiter, put it in quotes.",
            *(grid.place, widths[max(widths)], widths[min(widths)]),
        )
    records, headings = [], _words(header)
    for number, cells in body:
        where = f"{grid.place} {number}"
        if _words(cells) == headings:
            logger.warning("%s repeats the header, and is left out.", where)
        else:
            records.append(_record(header, cells, where, is_delimited=grid.delimiter is not None))
    return Table(records, titles, grid.delimiter)


def _words(cells: list[str]) -> list[str]:
    return [cell.lower() for cell in cells if cell]


def _check_header(header: list[str], body: Rows, where: str) -> None:
    if repeated := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
        raise UserError(f"{where}: two columns are called '{repeated[0]}'. Rename one.")
    if any(not name and any(any(cells[n : n + 1]) for _, cells in body) for n, name in enumerate(header) if n):
        logger.warning("%s: a column has no heading. If the headings take two rows, join them.", where)


def _record(header: list[str], cells: list[str], where: str, is_delimited: bool) -> Record:
    check_size(sum(map(len, cells)), where)
    if is_delimited and any(cells[len(header) :]):
        raise UserError(
            f"{where}: there are {len(cells)} cells under {len(header)} headings. Put quotes round a cell that holds "
            "the delimiter."
        )
    named = enumerate(zip_longest(header, cells, fillvalue=""), start=1)
    return Record({name or f"column {n}": cell for n, (name, cell) in named if name or cell}, where)


_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 50
_FORMULA_STARTS = tuple("=+-@\t\r'")
_KEPT_AS_TEXT = re.compile(r'="([^"]*)"')  # how exports keep Excel from turning 007 into 7


def read_delimited(path: str | Path) -> Grid:
    text = read_text(path)
    if text[:4].lower() == "sep=" and text[5:6] == "\n":  # Excel's hint
        text, delimiter = text[5:], text[4]
    else:
        delimiter = "\t" if Path(path).suffix.lower() == ".tsv" and "\t" in text else _delimiter(text)
    return Grid(f"{path}, line", _rows(text, delimiter, path), delimiter)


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


def _delimiter(text: str) -> str:
    """The one that gives the largest share of the rows the same number of cells, if that is more than one."""

    def regularity(delimiter: str) -> tuple[float, int]:
        reader = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        widths = Counter(map(len, islice(filter(None, reader), _SAMPLE_ROWS)))
        return max(((count / widths.total(), width) for width, count in widths.items() if width > 1), default=(0, 0))

    best = max(_DELIMITERS, key=regularity)
    share, width = regularity(best)
    is_one_column = share <= 0.5 and width < 3 and best not in text.lstrip().partition("\n")[0]
    return _NO_DELIMITER if is_one_column else best


def _rows(text: str, delimiter: str, path: str | Path) -> Rows:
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


def _parse(text: str, delimiter: str, path: str | Path, quoting: Any = csv.QUOTE_MINIMAL) -> Rows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, list(map(_cell, cells))))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: not valid CSV ({error}). Close each quote, and double any inside a cell."
        ) from None
    return rows


def _cell(text: str) -> str:
    text = clean(text)
    return kept[1] if text.startswith("=") and (kept := _KEPT_AS_TEXT.fullmatch(text)) else text


_FORMULA = re.compile(rb"<(?:\w+:)?f[ />]")
_LITERAL = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]|[_*].')  # the parts of a number format that do not shape its digits


def read_workbook(path: str | Path) -> dict[str, Grid]:
    """Its sheets by name. Hidden rows and sheets are read like any other."""
    data = read_bytes(path)
    try:
        with ZipFile(BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > WORKBOOK_BYTES:
                raise UserError(f"{path}: it unpacks to over {WORKBOOK_BYTES:,} bytes. Export the sheet as CSV.")
            has_formulas = any(_FORMULA.search(archive.read(name)) for name in archive.namelist() if "sheets/" in name)
        book = _load(data, results=True)
        formulas = _load(data, results=False) if has_formulas else None
    except UserError:
        raise
    except Exception as error:  # a damaged file raises errors of every kind
        raise UserError(
            f"{path}: cannot be read as a workbook ({error}). Save it as .xlsx, with no password."
        ) from None
    grids = {}
    for sheet in book.worksheets:
        place = f"{path}, sheet '{sheet.title}', row"
        if formulas:
            _check_results(sheet, formulas[sheet.title], place)
        grids[sheet.title] = Grid(place, _sheet_rows(sheet))
    return grids


def _load(data: bytes, results: bool) -> Any:
    from openpyxl import load_workbook

    with warnings.catch_warnings(action="ignore"):  # on styles and extensions that it would lose in saving
        return load_workbook(BytesIO(data), data_only=results, keep_links=False)


def _cells(sheet: Any) -> list[Any]:
    """`iter_rows` would make every cell up to the farthest formatted one, which may be a billion."""
    return list(sheet._cells.values())


def _check_results(sheet: Any, formulas: Any, place: str) -> None:
    for cell in _cells(formulas):
        if cell.data_type == "f" and (result := sheet[cell.coordinate]).value is None and result.data_type == "n":
            raise UserError(
                f"{place} {cell.row}: the formula in {cell.coordinate} has no saved result. "
                "Open the file in a spreadsheet, and save it."
            )


def _sheet_rows(sheet: Any) -> Rows:
    rows: dict[int, dict[int, str]] = defaultdict(dict)
    for cell in _cells(sheet):
        if cell.value is not None:
            rows[cell.row][cell.column] = _text(cell.value, cell.number_format)
    for merged in sheet.merged_cells.ranges:  # a cell that spans rows belongs to each that has cells of its own
        text = rows.get(merged.min_row, {}).get(merged.min_col, "")
        for number in filter(rows.__contains__, range(merged.min_row, merged.max_row + 1)):
            rows[number][merged.min_col] = text
    return [(number, [row.get(n, "") for n in range(1, max(row) + 1)]) for number, row in sorted(rows.items())]


def _text(value: Any, number_format: str) -> str:
    if isinstance(value, str):
        return clean(re.sub(r"(?:_x000D_|\r)\n?", "\n", value))
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return Typed(_number(value, number_format.partition(";")[0]))
    return Typed(value.date() if isinstance(value, datetime) and value.time() == time() else value)


def _number(value: float, number_format: str) -> str:
    """All 15 digits that Excel keeps, however few it shows."""
    number, shape = Decimal(value if isinstance(value, int) else f"{value:.15g}"), _LITERAL.sub("", number_format)
    digits = f"{(number * 100 if '%' in shape else number).normalize():f}"
    mask = number_format.replace("\\", "")
    if re.fullmatch(r"0[-0 ]*", mask) and digits.isdecimal() and len(digits) <= mask.count("0"):  # a code
        return mask.replace("0", "{}").format(*digits.zfill(mask.count("0")))
    return digits + "%" * ("%" in number_format)


_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_LATEX = re.compile(r"(?<!\\)\\(?:frac|times|text|theta|beta|begin|boxed|right|neq)")
_OPENS_STRUCTURE = re.compile(r"""\[\s*[\]'"]|\[?\s*\{\s*['"]""")


def structure_in(cell: str, where: str, of_text: bool = False) -> Any:
    """Its JSON, or Python as pandas writes it; otherwise the cell. With `of_text`, "[0, 1]" is no list."""
    is_bracketed = cell[:1] + cell[-1:] in ("[]", "{}")
    if not is_bracketed or (of_text and not _OPENS_STRUCTURE.match(cell)):
        return cell
    if _LATEX.search(cell):
        raise UserError(
            f"{where}: a backslash in {cell:.60} would be read as an escape. Double it, or write an item a line."
        )
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    # NumPy leaves out the commas, and Python would join the strings.
    if re.search(r"\x00\s*\x00", _STRING.sub("\0", cell)):
        raise UserError(f"{where}: the list {cell:.60} has no commas between its items. Write it as JSON.")
    try:
        return json.loads(json.dumps(ast.literal_eval(cell)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
