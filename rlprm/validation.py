"""Checking settings, with messages that name the key and the remedy."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from rlprm.errors import UserError, suggest
from rlprm.files.text import read_text

Section = TypeVar("Section", bound=BaseModel)

_MAY_HOLD_SECRETS = {"endpoint", "key_env", "server", "url"}


def validate(
    section: type[Section], fields: Mapping[str, Any], where: object, other_keys: tuple[str, ...] = ()
) -> Section:
    """`other_keys` are valid at the top, and have been taken out already."""
    try:
        return section.model_validate(fields)
    except ValidationError as error:
        lines = (f"{where}: {_explain(problem, section, other_keys)}" for problem in error.errors())
        raise UserError("\n".join(lines)) from None


def read_json(section: type[Section], file: Path) -> Section:
    try:
        return validate(section, json.loads(read_text(file)), file)
    except json.JSONDecodeError as error:
        raise UserError(f"{file} is damaged: {error}. Remove it, and run the command that wrote it.") from None


def _explain(problem: Any, section: type[BaseModel], other_keys: tuple[str, ...]) -> str:
    location = [str(part) for part in problem["loc"]]
    key = ".".join(location)
    if problem["type"] == "extra_forbidden":
        known = {*_keys_under(section, location[:-1]), *(other_keys if len(location) == 1 else ())}
        return f"unknown key '{key}'. {suggest(location[-1], known)}"
    if problem["type"] == "missing":
        return f"'{key}' is missing. Add it, or pass `--{key} VALUE`."
    is_shown = not isinstance(problem["input"], dict | list) and _MAY_HOLD_SECRETS.isdisjoint(location)
    given = f" (it is {problem['input']!r})" if is_shown else ""
    return f"{key and f'{key}: '}{problem['msg'].removeprefix('Value error, ').rstrip('.')}{given}."


def _keys_under(annotation: Any, location: list[str]) -> Iterator[str]:
    """The keys that a section takes. Parts of a location that name no field are list indices or unions' tags."""
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        for inner in get_args(annotation):
            yield from _keys_under(inner, location)
    elif not location:
        yield from annotation.model_fields
    elif field := annotation.model_fields.get(location[0]):
        yield from _keys_under(field.annotation, location[1:])
    else:
        yield from _keys_under(annotation, location[1:])
