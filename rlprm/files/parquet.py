"""Parquet files."""

import json
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.records import Record, checked_record
from rlprm.files.text import read_bytes


def read_parquet(path: str | Path) -> list[Record]:
    import pyarrow as arrow
    from pyarrow import parquet

    data = read_bytes(path)
    try:
        table = parquet.ParquetFile(arrow.BufferReader(data)).read()
        for place, name in enumerate(table.column_names):
            if table[place].type == arrow.float32():  # widened directly, 0.1 would become 0.10000000149
                table = table.set_column(place, name, table[place].cast(arrow.string()).cast(arrow.float64()))
        rows = table.to_pylist()
    except (arrow.ArrowException, OSError, OverflowError, ValueError) as error:
        raise UserError(f"{path}: cannot be read as Parquet ({error}). Write it again.") from None
    if repeated := [name for name in table.column_names if table.column_names.count(name) > 1]:
        raise UserError(f"{path}: two columns are called '{repeated[0]}'. Rename one.")
    return [checked_record(row, f"{path}, row {number}") for number, row in enumerate(rows, start=1)]


def class_names(path: str | Path) -> dict[str, list[str]]:
    """For each column in which Hugging Face's `datasets` has stored classes by their numbers."""
    from pyarrow import parquet

    described = json.loads((parquet.read_schema(path).metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}
