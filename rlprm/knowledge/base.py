"""Knowledge bases: a file, or a folder of documents."""

import json
import logging
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from hashlib import sha256
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from rlprm.errors import UserError
from rlprm.files.numbers import with_plain_numbers
from rlprm.files.records import Record, read_parquet, read_records
from rlprm.files.tables import TABLES, Table, read_tables
from rlprm.files.text import read_bytes, read_text
from rlprm.knowledge.contexts import sentences_of, split_paragraphs
from rlprm.knowledge.report_files import html_text
from rlprm.knowledge.tables import is_table_line
from rlprm.runs.cache import cached
from rlprm.types import Passage

logger = logging.getLogger(__name__)

_FILE, _FORMAT = "passages.json", 2
_TITLE = re.compile(r"[^:=]{0,79}[^\s:=.!?]")
_NOTES = ("README", "LICENSE")

Found = Iterator[tuple[Passage, str]]
"""Passages, each with its place for messages."""
Reader = Callable[[Path, str], Found]


def load_knowledge(path: str | Path) -> list[Passage]:
    """Its passages, in a fixed order. Documents are chunked once, and again when any file's content changes."""
    path = Path(path).expanduser()
    files = _files(path)
    if all(_reader(file) is read_entries for file in files.values()):  # as quick to read as the cache is
        return _read(path, files)[0]
    if any(_reader(file) is read_entries for file in files.values()):
        others = [name for name, file in files.items() if _reader(file) is not read_entries]
        logger.warning("%s: beside its JSON Lines, %d other files are read, such as %s.", path, len(others), others[0])

    def build(folder: Path) -> None:
        passages, faults = _read(path, files)
        (folder / _FILE).write_text(json.dumps({"passages": list(map(astuple, passages)), "faults": faults}))

    contents = [(name, file.suffix, sha256(read_bytes(file)).hexdigest()) for name, file in files.items()]
    folder = cached("passages", [version("rlprm"), _FORMAT, contents], build, quiet=True)
    saved = json.loads((folder / _FILE).read_text())
    for fault in saved["faults"]:
        logger.warning("%s It is left out.", fault)
    return [Passage(*fields) for fields in saved["passages"]]


def _read(path: Path, files: dict[str, Path]) -> tuple[list[Passage], list[str]]:
    """With what is wrong with any documents that are left out."""
    passages, faults = [], []
    first_use: dict[str, str] = {}
    has_entries = any(_reader(file) is read_entries for file in files.values())
    for name, file in sorted(files.items(), key=lambda item: _reader(item[1]) is not read_entries):
        try:
            found = list(_reader(file)(file, name))
            first_use |= _new_ids(found, first_use)
        except UserError as error:
            if _reader(file) is read_entries or not has_entries:
                raise
            faults.append(str(error))  # JSON Lines open whatever lies beside them
        else:
            own = [passage for passage, _ in found]
            passages += _with_title(own, name) if len(files) > 1 else own
    if not passages:
        raise UserError(f"{path}: no entries found. Put text in files of these kinds: {', '.join(READERS)}.")
    return passages, faults


def _with_title(passages: list[Passage], name: str) -> list[Passage]:
    """So that a reader can tell whose revenue it is. It comes last, since a passage's first words are its heading."""
    first_line = [passage.text for passage in passages[:1] if _TITLE.fullmatch(passage.text)]
    title = ", ".join([Path(name).with_suffix("").as_posix(), *first_line])
    return [
        replace(each, text=f"{each.text.removesuffix('.')}. ({title})") if each.document == name else each
        for each in passages
    ]


def _new_ids(found: list[tuple[Passage, str]], taken: dict[str, str]) -> dict[str, str]:
    places: dict[str, str] = {}
    for passage, where in found:
        if first := places.get(passage.id) or taken.get(passage.id):
            raise UserError(f"{where}: the id '{passage.id}' is already used at {first}. Give each entry its own id.")
        places[passage.id] = where
    return places


def _reader(file: Path) -> Reader:
    return READERS.get(file.suffix.lower(), read_entries)


def _files(path: Path) -> dict[str, Path]:
    """Files by the name that their passages' ids carry. Hidden ones are editors' backups and the like."""
    if not path.is_dir():
        return {_name(Path(path.name)): path}
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    found = [file for file in found if not any(part.startswith((".", "~$")) for part in file.parts)]
    # A folder of JSON Lines may hold notes on them, and the files that they were made from.
    if entries := {file.with_suffix("") for file in found if file.suffix.lower() == ".jsonl"}:
        asides = [file for file in found if file.stem.upper() in _NOTES or file.with_suffix("") in entries]
        found = [file for file in found if file.suffix.lower() == ".jsonl" or file not in asides]
    if unread := [file.as_posix() for file in found if file.suffix.lower() not in READERS]:
        logger.warning("%s: %d files are of no kind that can be read, such as %s.", path, len(unread), unread[0])
    return {_name(file): path / file for file in found if file.suffix.lower() in READERS}


def _name(file: Path) -> str:
    return (file if file.suffix.lower() in READERS.keys() - {".jsonl"} else file.with_suffix("")).as_posix()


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


CHUNK_CHARACTERS = 600

_HEADING = re.compile(r"(#{1,6})\s+(.*\S)")
_UNDERLINED = re.compile(r"^(\w[^\n|]{0,200})\n([=-])\2{2,}[ \t]*$", re.MULTILINE)


def chunk(text: str, title: str = "") -> Iterator[str]:
    """Each is its sections' headings, then a paragraph, a table row, or whole sentences of a long paragraph."""
    headings = {0: title}
    blocks = list(_blocks(_UNDERLINED.sub(lambda match: f"{'#' * (1 + (match[2] == '-'))} {match[1]}", text)))
    for lines, following in zip(blocks, [*blocks[1:], ["# end"]], strict=False):
        if heading := _HEADING.fullmatch(lines[0]):
            level, under = len(heading[1]), _HEADING.fullmatch(following[0])
            headings = {above: own for above, own in headings.items() if above < level} | {
                level: heading[2].rstrip("# ")
            }
            pieces = [""] if under and len(under[1]) <= level else []  # a heading with nothing under it is not lost
        elif is_table_line(lines[0]):
            pieces = [row.text for row in split_paragraphs("\n".join(lines))] or [" ".join(lines)]
        else:
            pieces = list(_packed(" ".join(" ".join(lines).split())))
        # The narrowest leads, since retrieval favours a leading heading.
        lead = ": ".join(dict.fromkeys(filter(None, reversed(headings.values()))))
        yield from filter(None, (titled(lead, piece) if piece else lead for piece in pieces))


def titled(title: str, text: str) -> str:
    return text if text.casefold().startswith(title.casefold()) else f"{title}: {text}"


def _blocks(text: str) -> Iterator[list[str]]:
    """The lines of each heading, table and paragraph."""

    def kind(numbered: tuple[int, str]) -> object:
        number, line = numbered
        return number if _HEADING.fullmatch(line) else line and ("table" if is_table_line(line) else "prose")

    for name, run in groupby(enumerate(map(str.strip, text.split("\n"))), kind):
        if name != "":
            yield [line for _, line in run]


def _packed(paragraph: str) -> Iterator[str]:
    piece = ""
    for sentence in sentences_of(paragraph):
        is_short = len(sentence) <= CHUNK_CHARACTERS
        for part in [sentence] if is_short else textwrap.wrap(sentence, CHUNK_CHARACTERS, break_on_hyphens=False):
            if piece and len(piece) + len(part) >= CHUNK_CHARACTERS:
                yield piece
                piece = ""
            piece = f"{piece} {part}".lstrip()
    if piece:
        yield piece
