"""The passages in one file of a knowledge base."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from rlprm.errors import UserError
from rlprm.files.numbers import with_plain_numbers
from rlprm.files.parquet import read_parquet
from rlprm.files.records import Record, read_records
from rlprm.files.tables import TABLES, Table, read_tables
from rlprm.files.text import read_bytes, read_text
from rlprm.knowledge.chunks import chunk, titled
from rlprm.knowledge.tables import format_table
from rlprm.types import Passage

logger = logging.getLogger(__name__)

Found = Iterator[tuple[Passage, str]]
"""Passages, each with its place for messages."""
Reader = Callable[[Path, str], Found]

_WIDEST_SPAN = 200
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_HTML_BLOCKS = ("p", "div", "li", "dt", "dd", "section", "article", "blockquote", "pre", "table", "title", *_HEADINGS)


def read_entries(file: Path, name: str) -> Found:
    """JSON Lines or Parquet, whose entries are passages as they stand; or MedQuAD's documents."""
    records = read_parquet(file) if file.suffix.lower() == ".parquet" else read_records(file)
    for number, record in enumerate(records, start=1):
        fields = _fields(record)
        if "qapairs" in fields and "text" not in fields:
            yield from _numbered(f"{name}:{number}.", _medquad_chunks(fields, record.where), record.where)
        else:
            yield _entry(fields, f"{name}:{number}", record.where), record.where


def read_rows(file: Path, name: str) -> Found:
    """A row with a `text` column is an entry. Any other is written out with its headings."""
    tables = read_tables(file, _heads_entries)
    for table in tables:
        if len(headings := _headings(table)) == 1 and " " in headings[0]:  # a list of sentences may have no heading
            yield Passage(f"{name}:0.{tables.index(table)}", headings[0], name), str(file)
    rows = ((record, table.titles) for table in tables for record in _respelt(table))
    for number, (record, titles) in enumerate(rows, start=1):
        if "text" in (fields := _fields(record)):
            yield _entry(fields, f"{name}:{number}", record.where), record.where
        else:
            first, *others = ((heading, cell) for heading, cell in record.fields.items() if cell)
            details = "; ".join([*(f"{heading} = {cell}" for heading, cell in others), *titles])
            yield Passage(f"{name}:{number}", ": ".join(filter(None, [first[1], details])), name), record.where


def _heads_entries(cells: Sequence[str]) -> bool:
    headings = {cell.lower() for cell in cells if cell}
    return {"text"} < headings <= {"id", "title", "text", "document"}


def _headings(table: Table) -> list[str]:
    return [*table.records[0].fields] if table.records else []


def _respelt(table: Table) -> list[Record]:
    """The first column names its row, as a section's number may."""
    headings = _headings(table)
    return with_plain_numbers(table, text=[*headings[:1], *(each for each in headings if each.lower() == "id")])


def read_prose(file: Path, name: str) -> Found:
    text = read_text(file)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        return read_entries(file, name)
    return _numbered(f"{name}:", chunk(text), str(file), name)


def read_html(file: Path, name: str) -> Found:
    return _numbered(f"{name}:", chunk(html_text(file)), str(file), name)


def html_text(file: Path) -> str:
    """With headings and tables as Markdown has them."""
    from bs4 import BeautifulSoup

    page = BeautifulSoup(read_text(file), "lxml")
    for unseen in page(["script", "style", "template", "nav"]):
        unseen.extract()
    for string in page.find_all(string=True):
        if type(string).__name__ == "NavigableString":  # comments stay as they are, and are not text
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


def read_pdf(file: Path, name: str) -> Found:
    from io import BytesIO

    from pypdf import PdfReader

    data = read_bytes(file)
    try:
        pages = [page.extract_text() for page in PdfReader(BytesIO(data)).pages]
    except Exception as error:  # a damaged file raises errors of every kind
        raise UserError(f"{file}: cannot be read as a PDF ({error}). Save it again, with no password.") from None
    if not any(map(str.strip, pages)):
        raise UserError(f"{file}: it holds no text, so it may be a scan. Run OCR on it, or remove it.")
    if blank := [str(number) for number, text in enumerate(pages, start=1) if not text.strip()]:
        logger.warning("%s: no text on page %s.", file, ", ".join(blank))
    for number, text in enumerate(pages, start=1):
        yield from _numbered(f"{name}:p{number}.", chunk(text), f"{file}, page {number}", name)


READERS: dict[str, Reader] = {
    **dict.fromkeys([".jsonl", ".ndjson"], read_entries),
    **dict.fromkeys(TABLES, read_rows),
    **dict.fromkeys([".txt", ".md", ".markdown"], read_prose),
    **dict.fromkeys([".html", ".htm"], read_html),
    ".pdf": read_pdf,
}


def _numbered(prefix: str, texts: Iterator[str], where: str, document: str = "") -> Found:
    return ((Passage(f"{prefix}{number}", text, document), where) for number, text in enumerate(texts, start=1))


def _fields(record: Record) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.fields.items() if value is not None}


def _entry(fields: dict[str, Any], default_id: str, where: str) -> Passage:
    text = fields.get("text")
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"{where}: the entry has no text. Put its words, as a string, under the key 'text'.")
    name, title, document = (str(fields.get(key, "")).strip() for key in ("id", "title", "document"))
    return Passage(name or default_id, titled(title, text.strip()), document)


def _medquad_chunks(fields: dict[str, Any], where: str) -> Iterator[str]:
    try:
        answers = dict.fromkeys(" ".join((pair["Answer"] or "").split()) for pair in fields["qapairs"])
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{where}: 'QAPairs' must be a list of objects, each with an 'Answer'.") from None
    return (text for answer in answers for text in chunk(answer, title=str(fields.get("focus", "")).strip()))
