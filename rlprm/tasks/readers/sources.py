"""Where records come from: a file, or a Hugging Face dataset."""

import re
from pathlib import Path

from pydantic import Field

from rlprm.errors import UserError
from rlprm.files.numbers import DecimalMark
from rlprm.files.parquet import class_names, read_parquet
from rlprm.files.records import Record, read_records
from rlprm.files.tables import TABLES
from rlprm.files.text import read_text
from rlprm.settings import Settings
from rlprm.tasks.readers.columns import Role, mapped
from rlprm.tasks.readers.hub import read_dataset, with_class_names
from rlprm.tasks.readers.spreadsheets import read_spreadsheet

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
