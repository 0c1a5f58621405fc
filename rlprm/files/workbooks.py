"""Excel workbooks, with each cell as the text that its author means by it."""

import re
import warnings
from collections import defaultdict
from datetime import datetime, time
from decimal import Decimal
from io import BytesIO
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from rlprm.errors import UserError
from rlprm.files.grids import Grid, Rows, Typed, clean
from rlprm.files.limits import WORKBOOK_BYTES
from rlprm.files.text import read_bytes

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
        grids[sheet.title] = Grid(place, _rows(sheet))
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


def _rows(sheet: Any) -> Rows:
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
