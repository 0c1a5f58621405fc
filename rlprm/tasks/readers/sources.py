"""Where records come from: a file, or a Hugging Face dataset."""

import re
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.records import Record, read_records

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_UNSUPPORTED_SUFFIXES = {".arrow", ".csv", ".gz", ".parquet", ".pdf", ".tsv", ".xls", ".xlsx", ".zip"}


def load_records(source: str, split: str | None, subset: str | None) -> list[Record]:
    path = Path(source).expanduser()
    if not str(source).strip():
        raise UserError("The dataset's name is empty. Give a file, a folder or a Hugging Face dataset (owner/name).")
    if path.is_dir() or _is_hub_name(str(source)):
        return _load_dataset(str(path), split, subset)
    if path.exists() and path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"{source}: {path.suffix} files are not supported. Export it as JSON Lines.")
    if path.exists() and (split or subset):
        raise UserError(f"{source}: a file has no splits or subsets. Leave out `split` and `subset`.")
    return read_records(path)


def _is_hub_name(source: str) -> bool:
    """True for `owner/name`, unless a data file's suffix or a local folder shows it to be a mistyped path."""
    path = Path(source)
    suffix = path.suffix.lower()
    is_data_file = suffix in _UNSUPPORTED_SUFFIXES or suffix.startswith((".js", ".ndjson", ".txt"))
    return bool(_HUB_NAME.fullmatch(source)) and not is_data_file and not path.parent.is_dir()


def _load_dataset(source: str, split: str | None, subset: str | None) -> list[Record]:
    import datasets  # slow to import, and files do not need it

    try:
        dataset = datasets.load_dataset(source, name=subset, split=split)
    except Exception as error:  # the hub's client, Arrow and each file format have unrelated error types
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise UserError(
            f"{source}: cannot load this as a Hugging Face dataset ({cause}). "
            "Check its name, split and subset and your connection, or give the path of a JSON Lines file."
        ) from error
    if split is None:
        if len(dataset) != 1:
            raise UserError(f"{source}: the dataset has several splits. Set `split` to one of: {', '.join(dataset)}.")
        [(split, dataset)] = dataset.items()
    return [Record(row, f"{source} ({split}), row {number}") for number, row in enumerate(dataset, start=1)]
