"""A report's file as a problem's context: a paragraph a line, and tables as lines of cells, headers first."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count, groupby, zip_longest
from pathlib import Path
from typing import Any

from more_itertools import consecutive_groups

from rlprm.errors import UserError
from rlprm.files.numbers import CLOSING, CURRENCY, UNIT_NOTE, is_amount, is_figure, with_plain_numbers
from rlprm.files.pages import Block, blocks_of
from rlprm.files.records import Record
from rlprm.files.tables import TABLES, Grid, Table, read_grids
from rlprm.files.text import read_text
from rlprm.files.words import read_pdf_words, typed_words
from rlprm.knowledge.tables import format_table

HTML = (".html", ".htm")
DOCUMENTS = (".pdf", ".txt", ".md", ".markdown", *HTML, *TABLES)

Rows = list[list[str]]

_BAR = re.compile(r"(?<!\\)\|")
_FILE_NAME = re.compile(r"(?!.*[:?!] )(?:\S+ ){0,7}\S+\.(?:pdf|txt|md|markdown|html?|[ct]sv|xls[xm]?|docx?)", re.I)
_RULE = re.compile(r"[\s|:+]*--[-\s|:+]*")
_WIDEST_SPAN = 200
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_HTML_BLOCKS = ("p", "div", "li", "dt", "dd", "section", "article", "blockquote", "pre", "table", "title", *_HEADINGS)


def is_file_name(text: str) -> bool:
    """Whether it is written as a document's name or path, and not as a sentence that ends with one."""
    return bool(_FILE_NAME.fullmatch(text))


def report_text(file: Path) -> str:
    """A file is read again only if it has changed. One of no known kind is taken for plain text."""
    if file.suffix.lower() in (".doc", ".docx", ".xls"):
        raise UserError(f"{file}: {file.suffix} files are not read. Save it as PDF, HTML or xlsx.")
    status = file.stat()
    return _report_text(file.resolve(), status.st_mtime_ns, status.st_size)


@cache
def _report_text(file: Path, *_version: int) -> str:
    if file.suffix.lower() == ".pdf":
        blocks: Iterable[Block] = blocks_of(read_pdf_words(file))
    else:
        blocks = _sheet_blocks(file) if file.suffix.lower() in TABLES else _text_blocks(file)
    # A bar in prose would make it a table's line, and two tables with no line between would be one.
    texts = (block.replace("|", "/") if isinstance(block, str) else f"{format_table(block)}\n" for block in blocks)
    if not (text := "\n".join(texts).strip("\n")).strip():
        raise UserError(f"{file}: it holds no text. Name another file.")
    return text


def _text_blocks(file: Path) -> Iterator[Block]:
    """Plain text may draw its tables with bars, tabs or spaces. HTML's have been given bars."""
    is_html = file.suffix.lower() in HTML
    for separator, run in groupby((html_text(file) if is_html else read_text(file)).split("\n"), _cell_separator):
        lines = list(run)
        if separator == "|":
            yield _tidy(line.split("|") for line in lines) if is_html else _barred(lines)
        elif is_html:
            yield from filter(None, (" ".join(line.lstrip("# ").split()) for line in lines))
        elif separator == "\t" and len(lines) > 1:
            yield _tidy(line.split("\t") for line in lines)
        else:
            yield from blocks_of([typed_words(line.expandtabs() for line in lines)])


def _cell_separator(line: str) -> str | None:
    if "|" in line and ("|" in line.split() or line.strip().startswith("|") or _RULE.fullmatch(line)):
        return "|"
    return "\t" if "\t" in line.strip() else None


def html_text(file: Path) -> str:
    """With headings and tables as Markdown has them."""
    from bs4 import BeautifulSoup, NavigableString

    page = BeautifulSoup(read_text(file), "lxml")
    for unseen in page(["script", "style", "template", "nav"]):
        unseen.extract()
    for string in page.find_all(string=True):
        if type(string) is NavigableString:  # comments stay as they are, and are not text
            string.replace_with(re.sub(r"\s+", " ", string))
    for power in page("sup"):
        power.insert(0, "^")
    for table in reversed(page("table")):
        table.string = "\n\n".join([*(caption.get_text() for caption in table("caption")), format_table(_grid(table))])
    for line_break in page("br"):
        line_break.replace_with("\n")
    for block in page(_HTML_BLOCKS):
        block.insert(0, f"\n\n{'#' * int(block.name[1])} " if block.name in _HEADINGS else "\n\n")
        block.append("\n\n")
    return page.get_text()


def _grid(table: Any) -> list[list[str]]:
    """A cell that spans rows or columns stands in each of them."""

    def span(cell: Any, name: str) -> range:
        size = str(cell.get(name, "")).strip()
        return range(min(int(size), _WIDEST_SPAN) or 1 if size.isdecimal() else 1)

    rows: list[dict[int, str]] = [{} for _ in table("tr")]
    for number, row in enumerate(table("tr")):
        for cell in row(["td", "th"], recursive=False):
            start = next(column for column in count() if column not in rows[number])
            for below in rows[number : number + len(span(cell, "rowspan"))]:
                below |= {start + offset: re.sub(r" ?\^ ", "^", cell.get_text(" ")) for offset in span(cell, "colspan")}
    return [[row.get(column, "") for column in range(max(row, default=-1) + 1)] for row in rows]


def _barred(lines: list[str]) -> Rows:
    if all(line.strip().startswith("|") and line.strip().endswith("|") for line in lines):
        lines = [line.strip()[1:-1] for line in lines]
    return _tidy([cell.strip().strip("*") for cell in _BAR.split(line)] for line in lines if not _RULE.fullmatch(line))


def _sheet_blocks(file: Path) -> Iterator[Block]:
    for name, grid in read_grids(file).items():
        if name and grid.rows:
            yield name
        for rows in _sheet_tables(grid):
            start = next((number for number, row in enumerate(rows) if not _is_title(row)), len(rows))
            titles = [" ".join(" ".join(row).split()) for row in rows[:start]]
            yield from titles
            if table := _tidy(rows[start:]):
                table[0][0] = " ".join([table[0][0], *filter(UNIT_NOTE.fullmatch, titles)])
                yield [table[0], *_respelt(table[1:], grid)]


def _sheet_tables(grid: Grid) -> list[Rows]:
    """An empty row ends a table only if a new header follows it: statements leave one between their sections."""
    rows = [(number, cells) for number, cells in grid.rows if any(cells)]
    tables: list[Rows] = []
    for run in consecutive_groups(rows, lambda row: row[0]):
        section = [cells for _, cells in run]
        first = next((row for row in section if not _is_title(row)), None)
        has_body = bool(tables) and any(is_amount(cell) for row in tables[-1] for cell in row)
        if not tables or (has_body and first and not any(map(is_amount, first))):
            tables.append([])
        tables[-1] += section
    return tables


def _is_title(row: list[str]) -> bool:
    return sum(map(bool, row)) == 1 and not any(map(is_figure, row))


def _respelt(rows: Rows, grid: Grid) -> Rows:
    """Where semicolons suggest decimal commas."""
    if grid.delimiter != ";":
        return rows
    records = [Record({str(place): cell for place, cell in enumerate(row)}, grid.place) for row in rows]
    return [[*each.fields.values()] for each in with_plain_numbers(Table(records, [], grid.delimiter), text=["0"])]


def _tidy(rows: Iterable[Iterable[str]]) -> Rows:
    """Without the columns that only lay a table out: margins, spacers, and those of "$" or ")" alone."""
    columns: Rows = []
    for column in zip_longest(*(_with_signs([cell.strip() for cell in row]) for row in rows), fillvalue=""):
        pairs = list(zip(columns[-1], column, strict=True)) if columns else []
        if pairs and all(a == b or not (a and b) for a, b in pairs):
            columns[-1] = [a or b for a, b in pairs]
        else:
            columns.append(list(column))
    return [list(row) for row in zip(*columns, strict=True)]


def _with_signs(cells: list[str]) -> list[str]:
    for place in range(len(cells) - 1):
        first, second = cells[place : place + 2]
        if CURRENCY.fullmatch(first) and is_figure(second):
            cells[place : place + 2] = "", first + second
        elif CLOSING.fullmatch(second) and is_amount(first):
            spans_two = place > 0 and cells[place - 1] == first
            cells[place - spans_two : place + 2] = *[""] * spans_two, first + second, ""
    return cells
