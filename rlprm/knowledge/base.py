"""Knowledge bases: a file or a folder of documents, cut into passages that can each be read alone."""

import json
import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from hashlib import sha256
from importlib.metadata import version
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import Any

from more_itertools import constrained_batches

from rlprm.errors import UserError
from rlprm.files.numbers import with_plain_numbers
from rlprm.files.records import Record, claim_ids, read_parquet, read_records
from rlprm.files.tables import TABLES, read_grids
from rlprm.files.text import HIDDEN, read_bytes, read_text
from rlprm.files.words import read_pdf_text
from rlprm.knowledge.contexts import sentences_of, split_paragraphs
from rlprm.knowledge.report_files import DOCUMENTS, HTML, html_text
from rlprm.knowledge.tables import is_table_line
from rlprm.runs.storage import cached
from rlprm.types import Passage

logger = logging.getLogger(__name__)

CHUNK_CHARACTERS = 600

_FILE, _FORMAT = "passages.json", 3
_SUFFIXES = (".jsonl", ".ndjson", *DOCUMENTS)
_TITLE = re.compile(r"[^:=]{0,79}[^\s:=.!?]")
_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_HEADING = re.compile(r"(#{1,6})\s+(.*\S)")
_UNDERLINED = re.compile(r"^(\w[^\n|]{0,200})\n([=-])\2{2,}[ \t]*$", re.MULTILINE)

Found = Iterator[tuple[Passage, str]]
"""Passages, each with its place for messages."""


def load_knowledge(path: str | Path) -> list[Passage]:
    """Its passages, in a fixed order. Documents are chunked once, and again when any file's content changes."""
    path = Path(path).expanduser()
    files = _files(path)
    documents = [name for name, file in files.items() if file.suffix.lower() in DOCUMENTS]
    if not documents:  # JSON Lines are as quick to read as the cache is
        return _read(path, files, documents)[0]
    if len(documents) < len(files):
        logger.warning("%s: %d files are read beside its JSON Lines, such as %s.", path, len(documents), documents[0])

    def build(folder: Path) -> None:
        passages, faults = _read(path, files, documents)
        (folder / _FILE).write_text(json.dumps({"passages": list(map(astuple, passages)), "faults": faults}))

    contents = [(name, file.suffix, sha256(read_bytes(file)).hexdigest()) for name, file in files.items()]
    folder = cached("passages", [version("rlprm"), _FORMAT, contents], build, quiet=True)
    saved = json.loads((folder / _FILE).read_text())
    for fault in saved["faults"]:
        logger.warning("%s It is left out.", fault)
    return [Passage(*fields) for fields in saved["passages"]]


def _files(path: Path) -> dict[str, Path]:
    """Files by the name that their passages' ids carry."""
    if not path.is_dir():
        return {path.name if path.suffix.lower() in (".ndjson", *DOCUMENTS) else path.stem: path}
    found = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    found = [file for file in found if not any(part.startswith(HIDDEN) for part in file.parts)]
    # A folder of JSON Lines may hold notes on them, and the files that they were made from.
    if entries := {file: file.with_suffix("") for file in found if file.suffix.lower() == ".jsonl"}:
        stems = set(entries.values())
        asides = {file for file in found if file.stem.upper() in ("README", "LICENSE") or file.with_suffix("") in stems}
        found = [file for file in found if file in entries or file not in asides]
    if unread := [file.as_posix() for file in found if file.suffix.lower() not in _SUFFIXES]:
        logger.warning("%s: %d files are of no kind that can be read, such as %s.", path, len(unread), unread[0])
    return {entries.get(file, file).as_posix(): path / file for file in found if file.suffix.lower() in _SUFFIXES}


def _read(path: Path, files: dict[str, Path], documents: list[str]) -> tuple[list[Passage], list[str]]:
    """The passages, JSON Lines first. Beside JSON Lines, a faulty document is left out, and its fault is returned."""
    passages, faults = [], []
    ids: dict[str, str] = {}
    for name in sorted(files, key=documents.__contains__):
        try:
            found = list(_passages_in(files[name], name))
            ids |= claim_ids(((passage.id, where) for passage, where in found), ids)
        except UserError as error:
            if name not in documents or len(documents) == len(files):
                raise
            faults.append(str(error))
        else:
            own = [passage for passage, _ in found]
            passages += _with_source(own, name) if len(files) > 1 else own
    if not passages:
        raise UserError(f"{path}: no entries found. Put text in files of these kinds: {', '.join(_SUFFIXES)}.")
    return passages, faults


def _with_source(passages: list[Passage], name: str) -> list[Passage]:
    """Ends each with its document's title, so that a reader can tell whose revenue it is. Headings stay first."""
    first_line = [passage.text for passage in passages[:1] if _TITLE.fullmatch(passage.text)]
    title = ", ".join([Path(name).with_suffix("").as_posix(), *first_line])
    return [
        replace(each, text=f"{each.text.removesuffix('.')}. ({title})") if each.document == name else each
        for each in passages
    ]


def _passages_in(file: Path, name: str) -> Found:
    suffix = file.suffix.lower()
    if suffix in TABLES:
        yield from _rows(file, name)
    elif suffix == ".pdf":
        for number, text in enumerate(read_pdf_text(file), start=1):
            yield from _numbered(f"{name}:p{number}.", chunk(text), f"{file}, page {number}", name)
    elif suffix in HTML:
        yield from _numbered(f"{name}:", chunk(html_text(file)), str(file), name)
    elif suffix in DOCUMENTS and not _JSON.match(text := read_text(file)):
        yield from _numbered(f"{name}:", chunk(text), str(file), name)
    else:
        for number, record in enumerate(read_parquet(file) if suffix == ".parquet" else read_records(file), start=1):
            if "qapairs" in (fields := _fields(record)) and "text" not in fields:
                yield from _numbered(f"{name}:{number}.", _medquad_chunks(fields, record.where), record.where)
            else:
                yield _entry(fields, f"{name}:{number}", record.where), record.where


def _rows(file: Path, name: str) -> Found:
    """A row with a `text` column is an entry. Any other is written out with its headings."""
    rows: list[tuple[Record, list[str]]] = []
    for sheet, grid in enumerate(read_grids(file).values()):
        table = grid.table(_heads_entries)
        headings = [*table.records[0].fields] if table.records else []
        if len(headings) == 1 and " " in headings[0]:  # a list of sentences may have no heading
            yield Passage(f"{name}:0.{sheet}", headings[0], name), str(file)
        labels = [*headings[:1], *(each for each in headings if each.lower() == "id")]  # such as a section's number
        rows += [(record, table.titles) for record in with_plain_numbers(table, text=labels)]
    for number, (record, titles) in enumerate(rows, start=1):
        if "text" in (fields := _fields(record)):
            yield _entry(fields, f"{name}:{number}", record.where), record.where
        else:
            first, *others = ((heading, cell) for heading, cell in record.fields.items() if cell)
            details = "; ".join([*(f"{heading} = {cell}" for heading, cell in others), *titles])
            yield Passage(f"{name}:{number}", ": ".join(filter(None, [first[1], details])), name), record.where


def _heads_entries(cells: Sequence[str]) -> bool:
    return {"text"} < {cell.lower() for cell in cells if cell} <= {"id", "title", "text", "document"}


def _numbered(prefix: str, texts: Iterator[str], where: str, document: str = "") -> Found:
    return ((Passage(f"{prefix}{number}", text, document), where) for number, text in enumerate(texts, start=1))


def _fields(record: Record) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.fields.items() if value is not None}


def _entry(fields: dict[str, Any], default_id: str, where: str) -> Passage:
    text = fields.get("text")
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"{where}: the entry has no text. Put its words, as a string, under the key 'text'.")
    name, title, document = (str(fields.get(key, "")).strip() for key in ("id", "title", "document"))
    return Passage(name or default_id, _titled(title, text.strip()), document)


def _medquad_chunks(fields: dict[str, Any], where: str) -> Iterator[str]:
    try:
        answers = dict.fromkeys(" ".join((pair["Answer"] or "").split()) for pair in fields["qapairs"])
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{where}: 'QAPairs' must be a list of objects, each with an 'Answer'.") from None
    return (text for answer in answers for text in chunk(answer, title=str(fields.get("focus", "")).strip()))


def chunk(text: str, title: str = "") -> Iterator[str]:
    """Each is its sections' headings, then a paragraph, a table row, or whole sentences of a long paragraph."""
    text = _UNDERLINED.sub(lambda match: f"{'#' if match[2] == '=' else '##'} {match[1]}", text)
    runs = groupby(enumerate(map(str.strip, text.split("\n"))), lambda numbered: _block_of(*numbered))
    blocks = [[line for _, line in run] for block, run in runs if block != "blank"]
    headings = {0: title}
    for lines, following in pairwise([*blocks, ["# end"]]):
        if heading := _HEADING.fullmatch(lines[0]):
            level, under = len(heading[1]), _HEADING.fullmatch(following[0])
            headings = {above: own for above, own in headings.items() if above < level}
            headings[level] = heading[2].rstrip("# ")
            pieces = [""] if under and len(under[1]) <= level else []  # a heading with nothing under it is not lost
        elif is_table_line(lines[0]):
            pieces = [row.text for row in split_paragraphs("\n".join(lines))] or [" ".join(lines)]
        else:
            pieces = _packed(" ".join(" ".join(lines).split()))
        # The narrowest leads, since retrieval favours a leading heading.
        lead = ": ".join(dict.fromkeys(filter(None, reversed(headings.values()))))
        yield from filter(None, (_titled(lead, piece) if piece else lead for piece in pieces))


def _block_of(number: int, line: str) -> int | str:
    """Consecutive lines with one value make a block. Each heading is a block of its own."""
    if _HEADING.fullmatch(line):
        return number
    return "table" if is_table_line(line) else "prose" if line else "blank"


def _packed(paragraph: str) -> list[str]:
    """As many whole sentences as fit in each chunk, with a space between them. Only a longer one is broken."""
    wrapper = textwrap.TextWrapper(CHUNK_CHARACTERS, break_on_hyphens=False)
    parts = (wrapper.wrap(each) if len(each) > CHUNK_CHARACTERS else [each] for each in sentences_of(paragraph))
    batches = constrained_batches(chain(*parts), CHUNK_CHARACTERS + 1, get_len=lambda part: len(part) + 1)
    return list(map(" ".join, batches))


def _titled(title: str, text: str) -> str:
    return text if text.casefold().startswith(title.casefold()) else f"{title}: {text}"
