"""Tables in reports: lines of cells joined by " | ", and which headers belong to which row."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from rlprm.files.figures import YEAR

_BARE_YEAR = re.compile(r"(?:19|20)\d\d(?:\s*[-\u2013/]\s*\d{2,4})?(?:\s*\(\s*\w\s*\)|\*)*(?:\s*[$€£%]\S*)?")
_FIGURE = re.compile(r"[^\w']*\d[\d\W]*(?:thousand|million|billion|[kmx]|bn|bps)?(?:\s*\(.*\))?\W*", re.IGNORECASE)
_NIL = re.compile(r"\W*[-\u2012-\u2015]\W*")
_UNIT = re.compile(r"thousand|million|billion|000|[$€£%]", re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"[\s|:]*---[-\s|:]*")


@dataclass(frozen=True)
class Row:
    """A row of values. Positions count the table's lines from 0."""

    position: int
    headers: tuple[int, ...]
    """The lines without which the row cannot be read: its column headers and its section's title."""
    section: str
    label: str
    notes: tuple[str, ...]
    """What the header says of every column, such as "in millions"."""
    cells: tuple[tuple[str, str], ...]
    """Each value that is not blank, after its column's name."""
    title: str = ""
    """Its table's, where that is needed."""

    @property
    def subject(self) -> str:
        return ", ".join(filter(None, [self.title, self.section, self.label]))

    @property
    def text(self) -> str:
        """The row made self-contained: "Inventory: 2022 = 30; 2023 = 50"."""
        subject = f"{self.subject} ({'; '.join(self.notes)})".strip() if self.notes else self.subject
        facts = [f"{name} = {value}" if name else value for name, value in self.cells]
        return ": ".join(filter(None, [subject, "; ".join(facts)]))


def format_table(rows: Iterable[Iterable[object]]) -> str:
    """One line a row. Bars and line breaks within a cell would read as structure, so they are replaced."""
    cleaned = [[" ".join(str("" if cell is None else cell).replace("|", "/").split()) for cell in row] for row in rows]
    return "\n".join(" | ".join(cells) for cells in cleaned if any(cells))


def is_table_line(line: str) -> bool:
    return "|" in line.split() or ("|" in line and bool(_MARKDOWN_RULE.fullmatch(line)))


def read_table(lines: Sequence[str]) -> Iterator[Row]:
    """The rows of values. Headers may span several lines, be missing, or start again further down."""
    grid = _grid(lines)
    positions = [position for position, cells in enumerate(grid) if any(cells)]
    header = positions[: _header_height([grid[position] for position in positions])]
    section: list[int] = []
    for position in positions[len(header) :]:
        label, *values = cells = grid[position]
        if not label and sum(map(bool, values)) > 1 and _has_year(values) and not _has_figure(values):
            header, section = [position], []
        elif _is_title(cells) and position != positions[-1]:
            section = [position]
        else:
            title = "".join(cell for line in section for cell in grid[line])
            notes, names = _read_header([grid[line] for line in header], len(values))
            filled = tuple((name, value) for name, value in zip(names, values, strict=True) if value)
            yield Row(position, (*header, *section), title.rstrip(":"), label.rstrip(":"), notes, filled)
            if label.lower().startswith("total"):
                section = []


def with_years_across(lines: Sequence[str]) -> str:
    """The table, transposed if its rows are years, so that a row holds one quantity over time."""
    rows = list(read_table(lines))
    labels, columns = [row.label for row in rows], [dict(row.cells) for row in rows]
    names = list(dict.fromkeys(name for column in columns for name in column))
    is_by_year = 2 * sum(bool(_BARE_YEAR.fullmatch(label)) for label in labels) > max(len(rows), 2)
    is_grid = len(set(labels)) == len(rows) and all(len(dict(row.cells)) == len(row.cells) for row in rows)
    if not (is_by_year and is_grid) or _has_year(names):
        return "\n".join(lines)
    body = ([name, *(column.get(name) for column in columns)] for name in names)
    return format_table([["; ".join(rows[0].notes), *labels], *body])


def _grid(lines: Sequence[str]) -> list[list[str]]:
    """Cells in rows of equal length, without Markdown's rules and outer bars."""
    if all(line.strip().startswith("|") for line in lines):
        lines = [line.strip().removeprefix("|").removesuffix("|") for line in lines]
    rows = [[] if _MARKDOWN_RULE.fullmatch(line) else [cell.strip() for cell in line.split("|")] for line in lines]
    width = max(map(len, rows))
    return [row + [""] * (width - len(row)) for row in rows]


def _header_height(rows: Sequence[Sequence[str]]) -> int:
    height = 0
    for number, (label, *values) in enumerate(rows[:-1], start=1):
        if _has_figure(values):
            break
        if not any(values):
            continue  # a caption if more headers follow, and otherwise the first section's title
        above = [" ".join(column).strip() for column in zip(*rows[:height], strict=True)][1:]
        adds_years = _has_year(values) and not _has_year(above) and any(_has_figure(row[1:]) for row in rows[number:])
        if label and above and all(above) and not adds_years:
            break  # every column has its name, so these words are values
        height = number
    return height


def _has_figure(cells: Sequence[str]) -> bool:
    return any(_NIL.fullmatch(cell) or (_FIGURE.fullmatch(cell) and not _is_heading_number(cell)) for cell in cells)


def _is_heading_number(cell: str) -> bool:
    """A year, or the "$000" that gives a column's unit."""
    return bool(_BARE_YEAR.fullmatch(cell)) or re.sub(r"\D", "", cell) == "000"


def _has_year(cells: Sequence[str]) -> bool:
    return any(YEAR.search(cell) for cell in cells)


def _is_title(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(filled) == 1 and (bool(cells[0]) or not _has_figure(filled))


def _read_header(header: Sequence[Sequence[str]], width: int) -> tuple[tuple[str, ...], list[str]]:
    """Its notes, and each column's name."""
    notes = [row[0] for row in header if _UNIT.search(row[0]) or not any(row[1:])]
    naming_rows = []
    for _, *names in header:
        distinct = {name for name in names if name}
        if len(distinct) == 1 and len(names) > 1 and len(header) > 1:
            notes.extend(distinct)  # it applies to every column, so once is enough
        else:
            naming_rows.append(names)
    naming_rows[:-1] = map(_spread, naming_rows[:-1])
    columns = [" ".join(filter(None, (row[column] for row in naming_rows))) for column in range(width)]
    return tuple(map(_bare, notes)), columns


def _bare(note: str) -> str:
    return note.replace("(", "").replace(")", "").strip(",: ")


def _spread(names: list[str]) -> list[str]:
    """Repeats merged headers over their columns, when equal spans leave no doubt about which those are."""
    filled = [(column, name) for column, name in enumerate(names) if name]
    if not filled or len(names) % len(filled):
        return names
    span = len(names) // len(filled)
    if any(column // span != block for block, (column, _) in enumerate(filled)):
        return names
    return [name for _, name in filled for _ in range(span)]
