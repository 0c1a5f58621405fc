"""A spreadsheet's rows, under the headings that are found in it."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from rlprm.errors import UserError, suggest
from rlprm.files.delimited import read_delimited
from rlprm.files.grids import Grid, Rows
from rlprm.files.records import Record, check_size
from rlprm.files.workbooks import read_workbook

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
