"""Hugging Face datasets, by name or in a folder."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rlprm.errors import UserError
from rlprm.files.records import Record, checked_record, read_records
from rlprm.files.tables import TABLES, read_table
from rlprm.tasks.readers.columns import ColumnMap, answer_key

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
