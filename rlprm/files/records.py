"""Records from JSON, JSON Lines and Parquet, and checks on their values whose messages name the row and key."""

import ast
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any

from rlprm.arithmetic import format_number
from rlprm.errors import UserError
from rlprm.files.text import read_bytes, read_text, reading_as
from rlprm.settings import Section, validate

# No real file comes near these limits. Past them a mistake is likelier than a need, and reading on could take hours.
ROW_CHARACTERS = 10_000_000
NESTING = 100
MOST_STEPS = 5_000  # in one gold derivation or labelled trace

_JSON_NAMES: dict[type, str] = {object: "values", str: "strings", list: "lists", dict: "objects"}
TRUTHS: dict[Any, bool | None] = {
    **dict.fromkeys([True, "true", "right", "correct", "yes", "y", "1", "1.0"], True),
    **dict.fromkeys([False, "false", "wrong", "incorrect", "no", "n", "0", "0.0"], False),
    **dict.fromkeys([None, "", "?", "unsure"]),
}
_EXPECTED_LAYOUT = "Write one JSON object a line, or one array of objects."
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_LATEX = re.compile(r"(?<!\\)\\(?:frac|times|text|theta|beta|begin|boxed|right|neq)")
_OPENS_STRUCTURE = re.compile(r"""\[\s*[\]'"]|\[?\s*\{\s*['"]""")


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]
    where: str
    """For messages: "f.jsonl, line 3", or "f.json, record 3" in an array."""


@dataclass
class _RepeatedKey(dict[str, Any]):
    """Stands in for an object that repeats a key, until the record that holds it is known."""

    key: str


def read_records(path: str | Path, encoding: str | None = None) -> list[Record]:
    """The objects in a file. Its content, not its suffix, tells JSON Lines from JSON; blank lines are skipped."""
    text = read_text(path, encoding)
    if text.lstrip().startswith("["):
        return [checked_record(value, f"{path}, record {n}") for n, value in enumerate(_parse(text, path), start=1)]
    # Not splitlines(), which also splits at U+2028 and others that JSON allows inside strings.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if lines and lines[0][1].strip() == "{":  # one indented object
        return [checked_record(_parse(text, path), f"{path}, line {lines[0][0]}")]
    # Files joined with `cat` keep their byte-order marks.
    return [checked_record(_parse(line.lstrip("\ufeff"), path, n), f"{path}, line {n}") for n, line in lines]


def _parse(text: str, path: str | Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{where}: not valid JSON. {_remedy(error)}") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line}: a value is nested too deeply or is too long. Quote it.") from None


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
    if len(fields := dict(pairs)) < len(pairs):
        return _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


def checked_record(value: Any, where: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where}: expected an object in braces, not {json.dumps(value)[:40]}. {_EXPECTED_LAYOUT}")
    level: list[Any] = [value]
    size = 0
    for _ in range(NESTING + 1):
        if repeated := [item.key for item in level if isinstance(item, _RepeatedKey)]:
            raise UserError(f"{where}: the key '{repeated[0]}' is repeated. Keep one of them.")
        size += sum(len(item) if isinstance(item, str) else 1 for item in level)
        if size > ROW_CHARACTERS:
            raise UserError(f"{where}: it has over {ROW_CHARACTERS:,} characters. Split it, or use a knowledge base.")
        parents = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not (level := [child for parent in parents for child in parent]):
            return Record(value, where)
    raise UserError(f"{where}: values are nested over {NESTING} deep. Flatten them.")


def claim_ids(ids: Iterable[tuple[str, str]], taken: Mapping[str, str]) -> dict[str, str]:
    """Each id's place in its file. It refuses an id that is repeated, or that is `taken` already."""
    places: dict[str, str] = {}
    for name, where in ids:
        if first := places.get(name) or taken.get(name):
            raise UserError(f"{where}: the id '{name}' is already used at {first}. Give each its own id, or none.")
        places[name] = where
    return places


def read_parquet(path: str | Path) -> list[Record]:
    import pyarrow as arrow
    from pyarrow import parquet

    with reading_as("Parquet", path, "Write it again."):
        table = parquet.ParquetFile(arrow.BufferReader(read_bytes(path))).read()
        for place, name in enumerate(table.column_names):
            if table[place].type == arrow.float32():  # widened directly, 0.1 would become 0.10000000149
                table = table.set_column(place, name, table[place].cast(arrow.string()).cast(arrow.float64()))
        rows = table.to_pylist()
    if repeated := [name for name in table.column_names if table.column_names.count(name) > 1]:
        raise UserError(f"{path}: two columns are called '{repeated[0]}'. Rename one.")
    return [checked_record(row, f"{path}, row {number}") for number, row in enumerate(rows, start=1)]


def structure_in(cell: str, where: str, of_text: bool = False) -> Any:
    """The list or object in a cell, in JSON or Python; otherwise the cell. With `of_text`, "[0, 1]" stays text."""
    is_bracketed = cell[:1] + cell[-1:] in ("[]", "{}")
    if not is_bracketed or (of_text and not _OPENS_STRUCTURE.match(cell)):
        return cell
    if _LATEX.search(cell):
        remedy = "Double it, or write an item a line."
        raise UserError(f"{where}: a backslash in {cell:.60} would be read as an escape. {remedy}")
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # NumPy leaves out the commas, and Python would join the strings.
    if re.search(r"\x00\s*\x00", _STRING.sub("\0", cell)):
        raise UserError(f"{where}: the list {cell:.60} has no commas between its items. Write it as JSON.")
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return json.loads(json.dumps(ast.literal_eval(cell)))
    return cell


def is_blank(value: Any) -> bool:
    """Whether a value stands for an empty cell; pandas writes those as NaN."""
    if isinstance(value, float):
        return math.isnan(value)
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, Sequence | Mapping) and not value)


def as_text(value: Any, key: str, where: str) -> str:
    """A string, number or boolean as text that is not empty."""
    if is_blank(value):
        raise UserError(f"{where}: '{key}' is missing or empty. Fill it in, or remove the row.")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float | Decimal) and Decimal(value).is_finite():
        return format_number(value)
    if isinstance(value, date):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, str):
        raise _wrong_type(value, key, where, "text or a number")
    return value.strip()


def as_list(value: Any, key: str, where: str, of: type = object) -> list[Any]:
    if not isinstance(value, list | tuple) or not all(isinstance(item, of) for item in value):
        raise _wrong_type(value, key, where, f"a list of {_JSON_NAMES[of]}")
    return list(value)


def as_mapping(value: Any, key: str, where: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise _wrong_type(value, key, where, "an object in braces")
    return dict(value)


def check_step_count(steps: tuple[str, ...], where: str) -> None:
    if len(steps) > MOST_STEPS:
        raise UserError(f"{where}: there are {len(steps):,} steps, and the limit is {MOST_STEPS:,}. Join some.")


def _wrong_type(value: Any, key: str, where: str, expected: str) -> UserError:
    found = "missing" if value is None else f"{value!r:.60}"
    return UserError(f"{where}: '{key}' is {found}. Write it as {expected}.")


def as_truth(value: Any, key: str, where: str) -> bool | None:
    try:
        return TRUTHS[value.strip().lower() if isinstance(value, str) else value]
    except (KeyError, TypeError):
        raise UserError(f"{where}: '{key}' holds {value!r:.60}. Write true, false or null.") from None


def read_json(section: type[Section], file: Path) -> Section:
    try:
        return validate(section, json.loads(read_text(file)), file)
    except json.JSONDecodeError as error:
        raise UserError(f"{file} is damaged: {error}. Remove it, and run the command that wrote it.") from None
