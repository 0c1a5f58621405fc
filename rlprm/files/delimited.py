"""CSV and its relatives, as people save them and as spreadsheets will open them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from rlprm.errors import UserError
from rlprm.files.grids import Grid, Rows, clean
from rlprm.files.text import read_text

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
