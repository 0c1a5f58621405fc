"""The base of every section of a recipe, and checking one with messages that name the key and the remedy."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from rlprm.errors import UserError, suggest

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
Section = TypeVar("Section", bound=BaseModel)

_MAY_HOLD_SECRETS = {"endpoint", "key_env", "server", "url"}


class Settings(BaseModel):
    """Plain, immutable data in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone. A plug-in that was loaded from a file cannot be unpickled in another process."""
        return super().__getstate__() | {"__dict__": {name: getattr(self, name) for name in type(self).model_fields}}


def validate(
    section: type[Section], fields: Mapping[str, Any], where: object, other_keys: tuple[str, ...] = ()
) -> Section:
    """`other_keys` are valid at the top, and have been taken out already."""
    try:
        return section.model_validate(fields)
    except ValidationError as error:
        lines = (f"{where}: {_explain(problem, section, other_keys)}" for problem in error.errors())
        raise UserError("\n".join(lines)) from None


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
