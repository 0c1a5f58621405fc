"""Reading a file or a Hugging Face dataset as problems."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from rlprm.errors import UserError
from rlprm.files.numbers import DecimalMark
from rlprm.files.records import Record, check_step_count, checked_record, claim_ids, read_parquet, read_records
from rlprm.files.tables import TABLES, read_table
from rlprm.files.text import read_text, reading_as
from rlprm.knowledge.contexts import with_excerpts
from rlprm.settings import Settings, validate
from rlprm.tasks.readers.attachments import with_reports
from rlprm.tasks.readers.formats import problems_in
from rlprm.tasks.readers.plain import ColumnMap, Role, answer_key, has_headings, mapped, spreadsheet_rows
from rlprm.types import Problem

logger = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNSUPPORTED = (".arrow", ".docx", ".gz", ".numbers", ".ods", ".pdf", ".xls", ".zip")
_DATA_SUFFIXES = (*_UNSUPPORTED, *TABLES, ".parquet", ".js", ".ndjson", ".txt")
_HUB_REMEDY = "Check its name, split and subset and your connection, or give the path of a file."


class Reading(Settings):
    """How to read a dataset, where it cannot say so itself."""

    split: str | None = None
    subset: str | None = None
    """This and `split` are of a Hugging Face dataset."""
    columns: dict[Role, str | None] = {}
    """The column that plays each role, where its name is not a common one. `answer: null` is for prompts alone."""
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    """Of a workbook that has several with questions."""
    decimal: DecimalMark | None = None
    """A spreadsheet's decimal mark, where its numbers do not show it."""
    encoding: str = Field(default="utf-8", min_length=1, exclude_if=lambda name: name == "utf-8", repr=False)
    """A text file's encoding, such as cp1252 or utf-16. The files that its rows name must be UTF-8."""
    documents: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The folder of the files that rows name, where they are not near the dataset."""


def read_problems(source: str | Path, *, max_context_chars: int | None = None, **reading: Any) -> list[Problem]:
    """Every problem in a spreadsheet, a JSON, JSON Lines or Parquet file, or a Hugging Face dataset.

    It takes a recipe source's keys: `split`, `subset`, `columns`, `sheet`, `decimal`, `encoding` and `documents`.
    A row that names a file gets the parts of it that its question needs.
    """
    given = {key: str(each) if isinstance(each, Path) else each for key, each in reading.items() if each is not None}
    return with_excerpts(read_source(str(source), validate(Reading, given, source)), None, max_context_chars)


def read_source(source: str, reading: Reading) -> list[Problem]:
    """Its problems, with their contexts whole."""
    name = "-".join(filter(None, [Path(source).stem, reading.subset, reading.split, reading.sheet]))
    rows: list[tuple[str, Problem]] = []
    for number, record in enumerate(_records(source, reading), start=1):
        for problem in problems_in(record, f"{name}-{number}", reading.columns.get("answer", "")):
            check_step_count(problem.reference.steps, record.where)
            rows.append((record.where, problem))
    if not rows:
        raise UserError(f"{source}: no problems found. Give it rows that hold a `question` and an `answer`.")
    claim_ids(((problem.id, where) for where, problem in rows), taken={})
    if reading.columns.get("document", "") is None:
        return [problem for _, problem in rows]
    return with_reports(rows, source, reading.documents)


def _records(source: str, reading: Reading) -> list[Record]:
    """With their columns mapped."""
    path, columns, encoding = Path(source).expanduser(), reading.columns, reading.encoding
    suffix = path.suffix.lower()
    if not source.strip():
        raise UserError("The dataset's name is empty. Give a file, a folder or a Hugging Face dataset (owner/name).")
    # A data file's suffix or a local folder shows `owner/name` to be a mistyped path.
    is_hub_name = _HUB_NAME.fullmatch(source) and not suffix.startswith(_DATA_SUFFIXES) and not path.parent.is_dir()
    is_dataset = path.is_dir() or is_hub_name
    if path.is_file() and suffix in _UNSUPPORTED:
        raise UserError(f"{source}: {suffix} files are not read. Save the questions as xlsx, CSV or JSON Lines.")
    if path.is_file() and (reading.split or reading.subset):
        raise UserError(f"{source}: a file has no splits or subsets. Leave out `split` and `subset`.")
    is_text_table = suffix == ".txt" and not is_dataset and read_text(path, encoding).lstrip()[:1] not in "[{"
    if is_text_table or (suffix in TABLES and not is_dataset):
        table = read_table(path, lambda cells: has_headings(cells, columns), reading.sheet, encoding)
        return spreadsheet_rows(table, columns, reading.decimal)
    if reading.sheet or reading.decimal:
        raise UserError(f"{source}: `sheet` and `decimal` are for CSV, TSV and xlsx files. Leave them out.")
    if is_dataset and encoding != "utf-8":
        raise UserError(f"{source}: `encoding` is for text files. Leave it out, or name a file as the source.")
    if is_dataset:
        with reading_as("a Hugging Face dataset", source, _HUB_REMEDY):
            records = read_dataset(str(path), reading.split, reading.subset, columns)
    elif suffix == ".parquet":
        records = _with_class_names(read_parquet(path), _class_names(path), columns)
    else:
        records = read_records(path, encoding)
    return [Record(mapped(each.fields, columns, each.where), each.where) for each in records]


def read_dataset(source: str, split: str | None, subset: str | None, columns: ColumnMap) -> list[Record]:
    import datasets  # slow to import, and files do not need it

    is_saved = any(Path(source, name).is_file() for name in ("state.json", "dataset_dict.json"))
    found = datasets.load_from_disk(source) if is_saved else datasets.load_dataset(source, name=subset, split=split)
    if isinstance(found, dict):
        if split not in found and (split or len(found) != 1):
            raise UserError(f"{source}: the dataset has splits. Set `split` to one of: {', '.join(found)}.")
        found = found[split := split or next(iter(found))]
    files = []
    if Path(source).is_dir() and not is_saved and not Path(source, "README.md").exists():  # which may configure it
        by_split = datasets.load_dataset_builder(source, name=subset).config.data_files or {}
        files = _files_of_split(source, split, by_split)
    if files and all(file.suffix == ".jsonl" for file in files):  # Arrow would give a column's values one type
        return [record for file in files for record in read_records(file)]
    rows = list(found)
    if found.builder_name == "csv" and not is_saved:
        for file in (file for file in files if file.suffix in TABLES):
            read_table(file)  # it refuses the stray delimiters that pandas lets shift a row
        # Left to itself, pandas reads the answer 007 as 7, and N/A as nothing.
        features = datasets.Features(dict.fromkeys(found.features, datasets.Value("string")))
        texts = datasets.load_dataset(source, name=subset, split=split, features=features, keep_default_na=False)
        for row, text in zip(rows, texts, strict=True):
            if key := answer_key(text, columns, source):
                row[key] = text[key]
    key = answer_key(rows[0], columns, source) if rows else None
    if getattr(found.features.get(key), "dtype", None) == "float32":  # widened, 0.1 has become 0.10000000149
        rows = [row | {key: row[key] and float(str(np.float32(row[key])))} for row in rows]
    place = f"{source} ({split})" if split else source
    records = [checked_record(row, f"{place}, row {number}") for number, row in enumerate(rows, start=1)]
    classes = {name: each.names for name, each in found.features.items() if isinstance(each, datasets.ClassLabel)}
    return _with_class_names(records, classes, columns)


def _files_of_split(folder: str, split: str | None, by_split: Mapping[Any, list[str]]) -> list[Path]:
    """`datasets` chooses among a folder's files by their names and kinds, and does not say which it leaves out."""
    used = {Path(file).resolve() for files in by_split.values() for file in files}
    data = (file for file in sorted(Path(folder).glob("[!.]*")) if file.suffix in (*TABLES, ".jsonl", ".parquet"))
    if unused := ", ".join(file.name for file in data if file.resolve() not in used):
        logger.warning("%s: these are in no split, and are not read: %s. List them as sources.", folder, unused)
    return list(map(Path, by_split.get(split, ())))


def _class_names(path: str | Path) -> dict[str, list[str]]:
    """The class names of each column of a Parquet file in which `datasets` has stored classes by number."""
    from pyarrow import parquet

    described = json.loads((parquet.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}


def _with_class_names(records: list[Record], classes: Mapping[str, Sequence[str]], columns: ColumnMap) -> list[Record]:
    """A class is stored as its number, from 0; MMLU's answers are such."""
    for column, names in classes.items():
        by_number = dict(enumerate(names))
        for record in records:
            if answer_key(record.fields, columns, record.where) == column:
                record.fields[column] = by_number.get(record.fields[column])
    return records
