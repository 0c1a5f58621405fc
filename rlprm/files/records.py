"""Sizes that no real file comes near. Past them a mistake is likelier than a need, and reading on could take hours."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlprm.errors import UserError
from rlprm.files.text import read_bytes, read_text

ROW_CHARACTERS = 10_000_000
NESTING = 100
YAML_CHARACTERS = 1_000_000
YAML_VALUES = 100_000
"""With every alias written out."""
WORKBOOK_BYTES = 2_000_000_000
"""Unpacked."""
STEPS = 5_000
"""In one gold derivation or labelled trace."""


_EXPECTED_LAYOUT = "Write one JSON object a line, or one array of objects."


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    where: str
    """For messages: "f.jsonl, line 3", or "f.json, record 3" in an array."""


class _RepeatedKeys(dict[str, Any]):
    """Stands in for an object that repeats a key, until the record that holds it is known."""

    def __init__(self, key: str) -> None:
        self.key = key


def read_records(path: str | Path) -> list[Record]:
    """The objects in a file. Its content, not its suffix, tells JSON Lines from JSON; blank lines are skipped."""
    text = read_text(path)
    # Not splitlines(), which also splits at U+2028 and others that JSON allows inside strings.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if not lines:
        return []
    opening = lines[0][1].strip()
    if opening.startswith("["):
        return _read_array(text, path)
    if opening == "{":  # one indented object
        return [checked_record(_parse(text, path), f"{path}, line {lines[0][0]}")]
    # Files joined with `cat` keep their byte-order marks.
    return [
        checked_record(_parse(line.lstrip("\ufeff"), path, number), f"{path}, line {number}") for number, line in lines
    ]


def _read_array(text: str, path: str | Path) -> list[Record]:
    return [
        checked_record(value, f"{path}, record {number}") for number, value in enumerate(_parse(text, path), start=1)
    ]


def _parse(text: str, path: str | Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{where}: not valid JSON. {_remedy(error)}") from None
    except (RecursionError, ValueError):
        raise UserError(
            f"{path}, line {first_line}: a value is nested too deeply or has too many digits. Write it as a string."
        ) from None


def _remedy(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith("```"):
        return "Remove the Markdown fence."
    if after.startswith(("#", "//", "/*")):
        return "Remove the comment."
    if after.rstrip() == "," or (before.endswith(",") and after.startswith(("]", "}"))):
        return "Remove the trailing comma."
    return f"{error.msg.removesuffix(' at').removesuffix(' starting')}. {_EXPECTED_LAYOUT}"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        return _RepeatedKeys(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


def checked_record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected an object in braces, not {json.dumps(value)[:40]}. {_EXPECTED_LAYOUT}")
    level: list[Any] = [value]
    size = 0
    for _ in range(NESTING + 1):
        if repeated := [item.key for item in level if isinstance(item, _RepeatedKeys)]:
            raise UserError(f"{where}: the key '{repeated[0]}' is repeated. Keep one of them.")
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        check_size(size, where)
        parents = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not (level := [child for parent in parents for child in parent]):
            return Record(value, where)
    raise UserError(f"{where}: values are nested over {NESTING} deep. Flatten them.")


def check_size(characters: int, where: str) -> None:
    if characters > ROW_CHARACTERS:
        raise UserError(
            f"{where}: the row holds over {ROW_CHARACTERS:,} characters. Split it, or put its documents in a "
            "knowledge base."
        )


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
