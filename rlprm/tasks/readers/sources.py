"""Where records come from: a file, or a Hugging Face dataset."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from rlprm.errors import UserError
from rlprm.files.numbers import DecimalMark
from rlprm.files.records import Record, checked_record, class_names, read_parquet, read_records
from rlprm.files.tables import TABLES, read_table
from rlprm.files.text import read_text
from rlprm.settings import Settings
from rlprm.tasks.excerpts import with_excerpts
from rlprm.tasks.readers.attachments import with_reports
from rlprm.tasks.readers.benchmarks import (
    is_pubmedqa,
    read_hotpotqa,
    read_medqa,
    read_musique,
    read_pubmedqa,
    read_tatqa,
    unpack_solution,
)
from rlprm.tasks.readers.columns import ColumnMap, Role, answer_key, check_step_count, mapped
from rlprm.tasks.readers.finqa import read_convfinqa, read_convfinqa_pot, read_finqa
from rlprm.tasks.readers.plain import problem_from_row
from rlprm.tasks.readers.spreadsheets import read_spreadsheet
from rlprm.types import Problem
from rlprm.validation import validate

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNSUPPORTED = (".arrow", ".docx", ".gz", ".numbers", ".ods", ".pdf", ".xls", ".zip")


class Reading(Settings):
    """What a dataset cannot say for itself."""

    split: str | None = None
    subset: str | None = None
    """This and `split` are of a Hugging Face dataset."""
    columns: dict[Role, str | None] = {}
    """The column that plays each role, where its name is not a common one. `answer: null` is for prompts alone."""
    sheet: str | None = Field(default=None, coerce_numbers_to_str=True)
    """Of a workbook that has several with questions."""
    decimal: DecimalMark | None = None
    """A spreadsheet's decimal mark, where its numbers do not show it."""
    documents: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """The folder of the files that rows name, where they are not near the dataset."""


def load_records(source: str, reading: Reading) -> list[Record]:
    """With their columns mapped."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if not str(source).strip():
        raise UserError("The dataset's name is empty. Give a file, a folder or a Hugging Face dataset (owner/name).")
    is_dataset = path.is_dir() or _is_hub_name(str(source))
    if path.is_file() and suffix in _UNSUPPORTED:
        raise UserError(f"{source}: {suffix} files are not read. Save the questions as xlsx, CSV or JSON Lines.")
    if path.is_file() and (reading.split or reading.subset):
        raise UserError(f"{source}: a file has no splits or subsets. Leave out `split` and `subset`.")
    if not is_dataset and (suffix in TABLES or (suffix == ".txt" and read_text(path).lstrip()[:1] not in "[{")):
        return read_spreadsheet(path, reading.columns, reading.sheet, reading.decimal)
    if reading.sheet or reading.decimal:
        raise UserError(f"{source}: `sheet` and `decimal` are for CSV, TSV and xlsx files. Leave them out.")
    if is_dataset:
        records = read_dataset(str(path), reading.split, reading.subset, reading.columns)
    elif suffix == ".parquet":
        records = with_class_names(read_parquet(path), class_names(path), reading.columns)
    else:
        records = read_records(path)
    return [Record(mapped(each.fields, reading.columns, each.where), each.where) for each in records]


def _is_hub_name(source: str) -> bool:
    """True for `owner/name`, unless a data file's suffix or a local folder shows it to be a mistyped path."""
    path = Path(source)
    is_data_file = path.suffix.lower().startswith((*_UNSUPPORTED, *TABLES, ".parquet", ".js", ".ndjson", ".txt"))
    return bool(_HUB_NAME.fullmatch(source)) and not is_data_file and not path.parent.is_dir()


def read_problems(
    source: str | Path,
    *,
    split: str | None = None,
    subset: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    documents: str | Path | None = None,
    max_context_chars: int | None = None,
) -> list[Problem]:
    """Every problem in a spreadsheet, a JSON, JSON Lines or Parquet file, or a Hugging Face dataset.

    A row that names a file gets the parts of it that its question needs.
    """
    settings = {"split": split, "subset": subset, "columns": columns or {}, "sheet": sheet, "decimal": decimal}
    reading = validate(Reading, settings | {"documents": documents and str(documents)}, source)
    return with_excerpts(read_source(str(source), reading), None, max_context_chars)


def read_source(source: str, reading: Reading) -> list[Problem]:
    """With their reports whole."""
    name = "-".join(filter(None, [Path(source).stem, reading.subset, reading.split, reading.sheet]))
    answer_column = reading.columns.get("answer", "")
    problems: list[tuple[str, Problem]] = []
    first_use: dict[str, str] = {}
    for number, record in enumerate(load_records(source, reading), start=1):
        for problem in _read_record(record, f"{name}-{number}", answer_column):
            if problem.id in first_use:
                raise UserError(
                    f"{record.where}: the id '{problem.id}' is already used at {first_use[problem.id]}. "
                    "Give each problem its own id, or remove the ids."
                )
            check_step_count(problem.reference.steps, record.where)
            first_use[problem.id] = record.where
            problems.append((record.where, problem))
    if not problems:
        raise UserError(f"{source}: no problems found. Give it rows that hold a `question` and an `answer`.")
    if reading.columns.get("document", "") is None:
        return [problem for _, problem in problems]
    return with_reports(problems, source, reading.documents)


def _read_record(record: Record, default_id: str, answer_column: str | None) -> Iterator[Problem]:
    keys = record.fields.keys()
    if keys >= {"pre_text", "table", "annotation"}:
        yield from read_convfinqa(record, default_id)
    elif keys >= {"questions", "programs"} and "question" not in keys:
        yield from read_convfinqa_pot(record, default_id)
    elif "options" in keys and isinstance(record.fields.get("answer_idx"), str):
        yield read_medqa(record, default_id)
    elif is_pubmedqa(record.fields):
        yield from read_pubmedqa(record)
    elif keys >= {"pre_text", "table"}:
        yield read_finqa(record, default_id)
    elif keys >= {"paragraphs", "questions"}:
        yield from read_tatqa(record, default_id)
    elif keys >= {"paragraphs", "question_decomposition"}:
        yield read_musique(record, default_id)
    elif keys >= {"context", "supporting_facts"}:
        yield read_hotpotqa(record, default_id)
    else:
        yield unpack_solution(
            problem_from_row(record.fields, record.where, default_id=default_id, answer_column=answer_column)
        )


logger = logging.getLogger(__name__)

_SAVED = ("state.json", "dataset_dict.json")


def read_dataset(source: str, split: str | None, subset: str | None, columns: ColumnMap) -> list[Record]:
    import datasets  # slow to import, and files do not need it

    is_saved = any(Path(source, name).is_file() for name in _SAVED)
    with _explaining(source):
        found = datasets.load_from_disk(source) if is_saved else datasets.load_dataset(source, name=subset, split=split)
    if isinstance(found, dict):
        if split not in found and (split or len(found) != 1):
            raise UserError(f"{source}: the dataset has splits. Set `split` to one of: {', '.join(found)}.")
        found = found[split := split or next(iter(found))]
    # A README may configure the loading in ways that only `datasets` knows.
    is_bare = Path(source).is_dir() and not is_saved and not Path(source, "README.md").exists()
    files = _local_files(source, split, subset) if is_bare else []
    if files and all(file.suffix == ".jsonl" for file in files):  # Arrow would give a column's values one type
        return [record for file in files for record in read_records(file)]
    rows = list(found)
    if found.builder_name == "csv" and not is_saved:
        for file in (file for file in files if file.suffix in TABLES):
            read_table(file)  # it refuses the stray delimiters that pandas lets shift a row
        with _explaining(source):
            rows = list(_with_text(rows, source, split, subset, columns))
    key = answer_key(rows[0], columns, source) if rows else None
    if getattr(found.features.get(key), "dtype", None) == "float32":  # widened, 0.1 has become 0.10000000149
        rows = [row | {key: row[key] and float(str(np.float32(row[key])))} for row in rows]
    place = f"{source} ({split})" if split else source
    records = [checked_record(row, f"{place}, row {number}") for number, row in enumerate(rows, start=1)]
    classes = {name: each.names for name, each in found.features.items() if isinstance(each, datasets.ClassLabel)}
    return with_class_names(records, classes, columns)


def with_class_names(records: list[Record], classes: Mapping[str, Sequence[str]], columns: ColumnMap) -> list[Record]:
    """A class is stored as its number, from 0; MMLU's answers are such."""
    for column, names in classes.items():
        by_number = dict(enumerate(names))
        for record in records:
            if answer_key(record.fields, columns, record.where) == column:
                record.fields[column] = by_number.get(record.fields[column])
    return records


@contextmanager
def _explaining(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's client, Arrow and each file format have unrelated error types
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise UserError(
            f"{source}: cannot load this as a Hugging Face dataset ({cause}). "
            "Check its name, split and subset and your connection, or give the path of a file."
        ) from error


def _local_files(folder: str, split: str | None, subset: str | None) -> list[Path]:
    """The split's. `datasets` chooses among a folder's files by their names and kinds, and does not say so."""
    import datasets

    by_split = datasets.load_dataset_builder(folder, name=subset).config.data_files or {}
    used = {Path(file).resolve() for files in by_split.values() for file in files}
    data = (file for file in sorted(Path(folder).glob("[!.]*")) if file.suffix in (*TABLES, ".jsonl", ".parquet"))
    if unused := [file.name for file in data if file.resolve() not in used]:
        logger.warning(
            "%s: these are in no split, and are not read: %s. List them as sources.", folder, ", ".join(unused)
        )
    return list(map(Path, by_split.get(split, ())))


def _with_text(
    rows: list[dict[str, Any]], source: str, split: str | None, subset: str | None, columns: ColumnMap
) -> Iterator[dict[str, Any]]:
    """Left to itself, pandas reads the answer 007 as 7, and N/A as nothing."""
    import datasets

    features = datasets.Features({name: datasets.Value("string") for row in rows[:1] for name in row})
    texts = datasets.load_dataset(source, name=subset, split=split, features=features, keep_default_na=False)
    for row, text in zip(rows, texts, strict=True):
        key = answer_key(text, columns, source)
        yield row | {key: text[key]} if key else row
