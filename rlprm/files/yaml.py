"""YAML 1.2, in which `1e-5` is a number and `no` is a word."""

import io
from math import inf
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from rlprm.errors import UserError
from rlprm.files.records import NESTING
from rlprm.files.text import read_text

_MOST_CHARACTERS = 1_000_000
_MOST_VALUES = 100_000  # with every alias written out
# ruamel.yaml lets Python's own errors through for values such as `!!int x`.
_PARSE_ERRORS = (YAMLError, ValueError, TypeError, LookupError, RecursionError)


class _Constructor(SafeConstructor):
    """Leaves dates as text, since `output_dir: 2030-01-31` names a folder."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """The mapping in a file; a file with nothing but comments gives an empty one."""
    text = read_text(path)
    try:
        data = _load(text)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    except _PARSE_ERRORS as error:
        raise UserError(_explain(error, text, path)) from None
    if not isinstance(data, dict | None):
        line = _yaml().compose(text).start_mark.line + 1
        found = "a list" if isinstance(data, list) else "a single value"
        raise UserError(f"{path}, line {line}: found {found}. Write `key: value` lines, with a space after the colon.")
    return data or {}


def parse_yaml_value(text: str) -> Any:
    """A value typed on the command line: a number, boolean, null, `[list]` or `{mapping}`, and otherwise text."""
    is_structured = text.lstrip().startswith(("[", "{", '"', "'"))
    # YAML would drop the end of `run #2`, and make a mapping of `Note: be brief`.
    if not is_structured and (len(text.split()) != 1 or text.startswith(tuple("#&*!|>%@`")) or text in ("---", "...")):
        return text
    try:
        value = _load(text)
    except UserError as error:
        raise UserError(f"Cannot read the value {text:.60}: {error}") from None
    except _PARSE_ERRORS:
        if is_structured:
            raise UserError(f"Cannot read {text}. Close its brackets and quotes, and repeat no key.") from None
        return text
    return text if isinstance(value, dict | list) and not is_structured else value


def dump_yaml(data: Any) -> str:
    """Block-style YAML with keys in their given order."""
    yaml = _yaml()
    yaml.default_flow_style = False
    yaml.width = 120
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    stream = io.StringIO()
    yaml.dump(data, stream)
    return stream.getvalue()


def _load(text: str) -> Any:
    """Before it builds any value, it counts them as if every alias were written out."""
    if len(text) > _MOST_CHARACTERS:
        raise UserError(f"it has over {_MOST_CHARACTERS:,} characters. Keep data in files of its own.")
    count, sizes = 0.0, dict[str | None, float]()
    parents: list[tuple[str | None, float]] = []
    for event in _yaml().parse(text):
        if isinstance(event, events.CollectionStartEvent):
            parents.append((event.anchor, count))
            sizes[event.anchor] = inf  # until it ends, an alias of it would hold itself
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = parents.pop()
            sizes[anchor] = count - start
        count += sizes.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        line = event.start_mark.line + 1
        if len(parents) > NESTING:
            raise UserError(f"values are nested over {NESTING} deep at line {line}. Flatten them.")
        if count > _MOST_VALUES:
            raise UserError(f"aliases and all, it has over {_MOST_VALUES:,} values by line {line}. Use fewer.")
    return _yaml().load(text)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)  # the C parser follows YAML 1.1
    yaml.Constructor = _Constructor
    return yaml


def _explain(error: Exception, text: str, path: str | Path) -> str:
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        return f"{path}: not valid YAML ({' '.join(str(error).split())}). Correct that value, or put it in quotes."
    mark = error.problem_mark
    where = f"{path}, line {mark.line + 1}"
    if isinstance(error, DuplicateKeyError):
        key = text[mark.index :].partition(":")[0]
        return f"{where}: the key '{key}' is repeated. Keep one of them."
    if text[mark.index : mark.index + 1] == "\t":
        return f"{where}: YAML does not allow a tab here. Use spaces."
    if "\u00a0" in "".join(text.split("\n")[max(mark.line - 1, 0) : mark.line + 1]):
        return f"{where}: not valid YAML, perhaps for a no-break space on this line or the one before. Retype it."
    problem = ", ".join(filter(None, [error.context, error.problem]))
    return f"{where}: not valid YAML ({problem}). Check the indentation, brackets and quotes up to this line."
