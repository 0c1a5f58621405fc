"""Tables in a context, as lines of cells joined by " | ": the headers of each row, and a row in few tokens."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal

from rlprm.arithmetic import NUMBER
from rlprm.files.numbers import YEAR
from rlprm.knowledge.retrieval import tokenize

_BARE_YEAR = re.compile(r"(?:19|20)\d\d(?:\s*[-\u2013/]\s*\d{2,4})?(?:\s*\(\s*\w\s*\)|\*)*(?:\s*[$€£%]\S*)?")
_FIGURE = re.compile(r"[^\w']*\d[\d\W]*(?:thousand|million|billion|[kmx]|bn|bps)?(?:\s*\(.*\))?\W*", re.IGNORECASE)
_NIL = re.compile(r"\W*[-\u2012-\u2015]\W*")
_UNIT = re.compile(r"thousand|million|billion|000|[$€£%]", re.IGNORECASE)
_WRITTEN_ROW = re.compile(rf"([^=]+): ([^=:]+ = -?{NUMBER}%?(?:; .*)?)")
_MARKDOWN_RULE = re.compile(r"[\s|:]*---[-\s|:]*")

# For writing a row in few tokens.
_SCALE = re.compile(r"\b(thousand|million|billion)s?\b|[$€£]\s?(?:m|bn|['\u2019]?000)\b", re.IGNORECASE)
_OWN_UNIT = re.compile(r"per (?:\w+ )?share|\bEPS\b|%", re.IGNORECASE)
_MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"
_AROUND_YEAR = re.compile(
    rf"(?:\b\d\d?\s+)?{_MONTH}[\s.]*(?:\d\d?\b)?[\s,]*"
    r"|\b(?:(?:for )?(?:the )?years? end(?:ed|ing)?|fiscal(?: years?)?|as (?:of|at)|at)\b|\(\s*\w\s*\)",
    re.IGNORECASE,
)
_YEAR = re.compile(r"(?<![\d.$])((?:19|20)\d\d)(?!\d|\.\d)|\bFY? ?(\d\d)\b", re.IGNORECASE)
_PART_OF_YEAR = re.compile(rf"\b[QH][1-4]\b|quarter|{_MONTH}", re.IGNORECASE)
_SEVERAL_YEARS = re.compile(r"years|-year|(?:\d|two|three|four|five|ten) year|cumulative", re.IGNORECASE)
_OPEN_ENDED = re.compile(r"\b(?:since|after|before|beyond|prior to|until|onwards?|thereafter)\s+(?:\w+ )?\d", re.I)
_COMPARES_CHANGES = re.compile(r"(?:change|difference) .*(?:average|growth|(?:in|de)crease)|than", re.IGNORECASE)
_CHANGE = re.compile(r"\b(?:change|increase|decrease|variance|difference|growth|inc\W*dec|vs\b)|\d over \d", re.I)
_PLAIN_FIGURE = re.compile(rf"(?P<sign>[-\u2212\u2013(]?)(?P<digits>{NUMBER})(?P<close>%?\)?%?)")
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # may be 1250 or 1.25, so it stays as written
_DASH = re.compile(r"[-\u2012-\u2015]+%?")

Cell = tuple[str, str]
"""A column's name, and a row's value in it."""


@dataclass(frozen=True)
class TableRow:
    """A row of values. Positions count the table's lines from 0."""

    position: int
    headers: tuple[int, ...]
    """The lines without which the row cannot be read: its column headers and its section's title."""
    section: str
    label: str
    notes: tuple[str, ...]
    """What the header says of every column, such as "in millions"."""
    cells: tuple[Cell, ...]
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

    @classmethod
    def read(cls, text: str) -> "TableRow | None":
        """The row whose `text` this is, as an excerpt of a report has it. Its notes stay in its label."""
        if not (found := _WRITTEN_ROW.fullmatch(text)):
            return None
        cells = tuple((name, value) for name, _, value in (each.rpartition(" = ") for each in found[2].split("; ")))
        return cls(0, (), "", found[1], (), cells)


def format_table(rows: Iterable[Iterable[object]]) -> str:
    """One line a row. Bars and line breaks within a cell would read as structure, so they are replaced."""
    cleaned = [[" ".join(str("" if cell is None else cell).replace("|", "/").split()) for cell in row] for row in rows]
    return "\n".join(" | ".join(cells) for cells in cleaned if any(cells))


def is_table_line(line: str) -> bool:
    return "|" in line.split() or ("|" in line and bool(_MARKDOWN_RULE.fullmatch(line)))


def table_rows(lines: Sequence[str]) -> Iterator[TableRow]:
    """The rows of values. Headers may span several lines, be missing, or start again further down."""
    grid = _grid(lines)
    positions = [position for position, cells in enumerate(grid) if any(cells)]
    header = positions[: _header_height([grid[position] for position in positions])]
    section: list[int] = []
    for position in positions[len(header) :]:
        label, *values = cells = grid[position]
        is_title = sum(map(bool, cells)) == 1 and (label or not _has_figure(values))
        if not label and sum(map(bool, values)) > 1 and _has_year(values) and not _has_figure(values):
            header, section = [position], []
        elif is_title and position != positions[-1]:
            section = [position]
        else:
            title = "".join(cell for line in section for cell in grid[line])
            notes, names = _read_header([grid[line] for line in header], len(values))
            filled = tuple((name, value) for name, value in zip(names, values, strict=True) if value)
            yield TableRow(position, (*header, *section), title.rstrip(":"), label.rstrip(":"), notes, filled)
            if label.lower().startswith("total"):
                section = []


def with_years_across(lines: Sequence[str]) -> str:
    """The table, transposed if its rows are years, so that a row holds one quantity over time."""
    rows = list(table_rows(lines))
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
    """A year is none, and nor is the "$000" that gives a column's unit."""
    numbers = (cell for cell in cells if _NIL.fullmatch(cell) or _FIGURE.fullmatch(cell))
    return any(not _BARE_YEAR.fullmatch(cell) and re.sub(r"\D", "", cell) != "000" for cell in numbers)


def _has_year(cells: Sequence[str]) -> bool:
    return any(YEAR.search(cell) for cell in cells)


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
    naming_rows[:-1] = map(_repeated_over_columns, naming_rows[:-1])
    columns = [" ".join(filter(None, (row[column] for row in naming_rows))) for column in range(width)]
    return tuple(re.sub(r"[()]", "", note).strip(",: ") for note in notes), columns


def _repeated_over_columns(names: list[str]) -> list[str]:
    """Repeats merged headers over their columns, when equal spans leave no doubt about which those are."""
    filled = [(column, name) for column, name in enumerate(names) if name]
    if not filled or len(names) % len(filled):
        return names
    span = len(names) // len(filled)
    if any(column // span != block for block, (column, _) in enumerate(filled)):
        return names
    return [name for _, name in filled for _ in range(span)]


def write_row(row: TableRow, question: str, has_namesake: bool) -> str:
    """As in "Revenue (millions): 2019 = 1640; 2018 = -95", with only the headers that the question needs."""
    cells, shared = _shorten_names(_asked_years(row.cells, question))
    unexplained = {word for word in tokenize(question) if word.isalpha()} - {*tokenize(row.label), "year"}
    is_dated = any(years_in(name) for name in (row.label, *dict(cells)))

    def is_needed(header: str) -> bool:
        is_mentioned = not unexplained.isdisjoint(tokenize(_SCALE.sub("", _AROUND_YEAR.sub("", header))))
        return is_mentioned or (not is_dated and bool(years_in(header)))

    shown = row if has_namesake or not row.label or is_needed(row.section) else replace(row, section="")
    notes = [note for note in (*row.notes, shared) if is_needed(note)]
    scale = _SCALE.search(" ".join([*row.notes, shared, row.section]))
    is_in_own_unit = _OWN_UNIT.search(row.label) or all("%" in value for _, value in cells)
    if scale and not is_in_own_unit and not _SCALE.search(" ".join([shown.subject, *notes, *dict(cells)])):
        notes.append(f"{scale[1].lower()}s" if scale[1] else scale[0])
    return replace(shown, notes=tuple(notes), cells=tuple((name, plain_figure(value)) for name, value in cells)).text


def _asked_years(cells: Sequence[Cell], question: str) -> list[Cell]:
    """Columns by year: the latest first, and only those that the question can need."""
    years = {name: found[0] for name, _ in cells if len(found := years_in(name)) == 1}
    if len(set(years.values())) < 2:
        return list(cells)
    dated = [cell for cell in cells if cell[0] in years]
    if years[dated[0][0]] < years[dated[-1][0]] and all(_PART_OF_YEAR.search(name) for name in years):
        dated.reverse()
    span = _span_asked(question, set(years.values()))
    dated = sorted((cell for cell in dated if years[cell[0]] in span), key=lambda cell: -years[cell[0]])
    # A column of changes only restates the years' figures.
    return dated + [(name, value) for name, value in cells if name and name not in years and not _CHANGE.search(name)]


def _span_asked(question: str, years: set[int]) -> Container[int]:
    """From the first year named to the last. A change in a year needs the year before it too."""
    asked = set(years_in(question))
    if not asked or not asked <= years or _OPEN_ENDED.search(question):
        return years
    if len(asked) == 1:
        return years if _SEVERAL_YEARS.search(question) else range(min(asked) - 1, max(asked) + 1)
    return range(min(asked) - bool(_COMPARES_CHANGES.search(question)), max(asked) + 1)


def years_in(text: str) -> list[int]:
    return [int(whole or f"20{short}") for whole, short in _YEAR.findall(text)]


def _shorten_names(cells: Sequence[Cell]) -> tuple[list[Cell], str]:
    """Without dates that no column needs, and without the words that all names share, which are returned."""
    names = [name for name, _ in cells]
    undated = [_AROUND_YEAR.sub("", name) if years_in(name) else name for name in names]
    words = [name.split() for name in (undated if len(set(undated)) == len(set(names)) else names)]
    shared = [word for own in words[:1] for word in own if all(word in each for each in words) and not word.isdigit()]
    if any(set(own) <= set(shared) for own in words) or len(words) == 1:
        shared = []
    shortened = [" ".join(word for word in own if word not in shared) for own in words]
    return [(name, value) for name, (_, value) in zip(shortened, cells, strict=True)], " ".join(shared)


def plain_figure(value: str) -> str:
    """As the calculator reads it: "$ (1,250)" is -1250."""
    bare = re.sub(r"[$€£¥]|(?<!\d)\s|\s(?!\d)", "", value)
    if _DASH.fullmatch(bare):
        return "0"
    figure = _PLAIN_FIGURE.fullmatch(bare)
    if not figure or (figure["sign"] == "(") != (")" in figure["close"]):
        return value
    digits = figure["digits"].replace(",", "")
    if "." in digits and not _DOTTED_THOUSANDS.fullmatch(digits):
        digits = f"{Decimal(digits).normalize():f}"
    return "-" * bool(figure["sign"]) + digits + "%" * ("%" in figure["close"])
