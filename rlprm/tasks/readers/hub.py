"""Hugging Face datasets, by name or in a folder."""

from pathlib import Path
from typing import Any

from rlprm.errors import UserError
from rlprm.files.records import Record, checked_record


def read_dataset(source: str, split: str | None, subset: str | None) -> list[Record]:
    try:
        dataset = _load(source, split, subset)
    except Exception as error:  # the hub's client, Arrow and each file format have unrelated error types
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise UserError(
            f"{source}: cannot load this as a Hugging Face dataset ({cause}). "
            "Check its name, split and subset and your connection, or give the path of a file."
        ) from error
    if isinstance(dataset, dict):
        if split not in dataset and (split or len(dataset) != 1):
            raise UserError(f"{source}: the dataset has splits. Set `split` to one of: {', '.join(dataset)}.")
        dataset = dataset[split := split or next(iter(dataset))]
    # A class is stored as its number, from 0; MMLU's answers are such.
    classes = getattr(getattr(dataset, "features", {}).get("answer"), "names", None)
    rows = (row | {"answer": dict(enumerate(classes)).get(row["answer"])} if classes else row for row in dataset)
    place = f"{source} ({split})" if split else source
    return [checked_record(row, f"{place}, row {number}") for number, row in enumerate(rows, start=1)]


def _load(source: str, split: str | None, subset: str | None) -> Any:
    import datasets  # slow to import, and files do not need it

    if any(Path(source, name).is_file() for name in ("state.json", "dataset_dict.json")):
        return datasets.load_from_disk(source)
    dataset = datasets.load_dataset(source, name=subset, split=split)
    first = next(iter(dataset.values())) if isinstance(dataset, dict) else dataset
    if getattr(first, "builder_name", None) != "csv":
        return dataset
    # Left to itself, pandas reads 007 as 7, and N/A as nothing.
    as_text = datasets.Features(dict.fromkeys(first.column_names, datasets.Value("string")))
    return datasets.load_dataset(source, name=subset, split=split, features=as_text, keep_default_na=False)
