"""CSV and its relatives, as people save them and as spreadsheets will open them."""

import csv
import io
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.files.text import read_text

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_SAMPLE_ROWS = 50
_FORMULA_STARTS = tuple("=+-@\t\r'")
_LONGEST_CELL = 2**27


def read_table(path: str | Path) -> tuple[list[Record], list[str]]:
    """The rows under the header, and any lines of title above it. Cells are stripped, and empty rows are skipped."""
    text = read_text(path)
    if text[:4].lower() == "sep=" and text[5:6] == "\n":  # Excel's hint
        rows = _rows(text[5:], text[4], path)
    else:
        rows = _rows(text, "\t" if Path(path).suffix.lower() == ".tsv" and "\t" in text else _delimiter(text), path)
    if not rows:
        return [], []
    # A title fills only its first cell. A header may leave that one empty, over a column of row names.
    start = next((place for place, (_, cells) in enumerate(rows) if any(cells[1:])), 0)
    (line, header), *body = rows[start:]
    if repeated := [name for name, count in Counter(map(str.lower, header)).items() if name and count > 1]:
        raise UserError(f"{path}, line {line}: two columns are called '{repeated[0]}'. Rename one.")
    if any(not name and any(any(cells[n : n + 1]) for _, cells in body) for n, name in enumerate(header) if n):
        logger.warning("%s, line %d: a column has no heading. If the headings take two rows, join them.", path, line)
    records = []
    for line, cells in body:
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: there are {len(cells)} cells under {len(header)} headings. Put quotes round a "
                "cell that holds the delimiter."
            )
        named = zip(header, [*cells, *[""] * len(header)], strict=False)
        fields = {name or f"column {n}": cell for n, (name, cell) in enumerate(named, start=1) if name or cell}
        records.append(Record(fields, f"{path}, line {line}"))
    return records, ["".join(cells) for _, cells in rows[:start]]


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """CSV in which text that a spreadsheet would run as a formula has an apostrophe before it."""
    stream = io.StringIO()
    cells = (
        ["'" + c if isinstance(c, str) and c.lstrip(" \n").startswith(_FORMULA_STARTS) else c for c in r] for r in rows
    )
    csv.writer(stream, lineterminator="\n").writerows([header, *cells])
    return stream.getvalue()


def as_written(cell: str) -> str:
    """A cell of `table_text`, without the apostrophe that it may have gained."""
    return cell.removeprefix("'")


def _delimiter(text: str) -> str:
    """The one that gives the largest share of the rows the same number of cells, if that is more than one."""

    def regularity(delimiter: str) -> tuple[float, int]:
        rows = islice(filter(None, csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter)), _SAMPLE_ROWS)
        widths = Counter(map(len, rows))
        return max(((count / widths.total(), width) for width, count in widths.items() if width > 1), default=(0, 0))

    best = max(_DELIMITERS, key=regularity)
    is_one_column = regularity(best)[0] <= 0.5 and best not in text.lstrip().partition("\n")[0]
    return _NO_DELIMITER if is_one_column else best


def _rows(text: str, delimiter: str, path: str | Path) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {reader.line_num}: not valid CSV ({error}). Close each quote, and double any inside a cell."
        ) from None
    return [(line, cells) for line, cells in rows if any(cells)]
