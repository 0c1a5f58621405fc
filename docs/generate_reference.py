"""Writes reference.md from the code: `python docs/generate_reference.py`. A test checks that it is current."""

import inspect
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo
from typer.main import get_command

import rlprm
from rlprm.cli import app
from rlprm.config.recipe import Recipe
from rlprm.config.rewards import RewardSpec
from rlprm.experiments.ablation.design import AblationSettings
from rlprm.experiments.audit.auditor import AuditSettings

PAGE = Path(__file__).with_name("reference.md")
_WORDS = {str: "text", int: "integer", float: "number", bool: "boolean", NoneType: "null", Any: "any"}
_INTRODUCTION = """# Reference

[Commands](#commands), [recipe keys](#recipe-keys) and the [Python API](#python-api).
`python docs/generate_reference.py` writes this page from the code."""


class WholeRecipe(Recipe):
    rewards: list[RewardSpec] = Field(default=["outcome"])
    """Each is a preset's name, a plug-in, or a mapping, which may start from a `preset`."""
    trainer: dict[str, Any] = {"preset": "grpo"}
    """Arguments of TRL's `GRPOConfig`, over those of a `preset` in trainers/: grpo or ppo."""
    extends: str | None = None
    """A recipe's file or bundled name, which this one changes."""
    ablation: AblationSettings | None = None
    audit: AuditSettings | None = None


def reference() -> str:
    parts = [_INTRODUCTION, "## Commands", *commands(get_command(app), "rlprm"), "## Recipe keys", *sections()]
    names = ([f"`rlprm.{name}`", summary(getattr(rlprm, name))] for name in rlprm.__all__)
    return "\n\n".join([*parts, "## Python API", table(["Name", "Is"], names)]) + "\n"


def commands(command: Any, path: str) -> Iterator[str]:
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")
    if not hasattr(command, "commands"):
        yield f"### `{path}`\n\n{command.help}"
        yield table(["Argument", "Default", "Meaning"], map(parameter_row, command.params))


def parameter_row(parameter: Any) -> list[str]:
    name = parameter.opts[0] if parameter.opts[0].startswith("--") else parameter.name.upper()
    has_default = not (parameter.default is None or parameter.default is False or parameter.default == "")
    default = "required" if parameter.required else f"`{parameter.default}`" * has_default
    annotation = parameter.type_descriptor.annotation
    choices = ", ".join(f"`{choice}`" for choice in get_args(annotation)) if get_origin(annotation) is Literal else ""
    return [f"`{name}`", default, f"{parameter.help or ''} {choices and f'One of {choices}.'}"]


def sections() -> Iterator[str]:
    """Each once, under the shortest key that takes it."""
    keys: dict[type[BaseModel], str] = {WholeRecipe: "The top level"}
    pending = [*keys]

    def kind(annotation: Any, key: str) -> str:
        origin, inner = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return kind(inner[0], key)
        if origin in (Union, UnionType):
            return " or ".join(dict.fromkeys(kind(each, key) for each in inner))
        if origin is Literal:
            return " or ".join(f"`{each}`" for each in inner)
        if origin is Callable:
            return "function"
        if origin:
            return f"mapping to {kind(inner[1], key)}" if origin is dict else f"list of {kind(inner[0], key)}"
        if not (inspect.isclass(annotation) and issubclass(annotation, BaseModel)):
            return _WORDS.get(annotation, "text")
        if annotation not in keys:
            tag = next((f" ({f.default})" for name, f in annotation.model_fields.items() if name == "rule"), "")
            keys[annotation] = key + tag
            pending.append(annotation)
        anchor = "".join(c for c in keys[annotation].replace(" ", "-") if c not in ".()")
        return f"[{keys[annotation]}](#{anchor})"

    for section in pending:
        prefix = "" if section is WholeRecipe else f"{keys[section].partition(' ')[0]}."
        rows = [
            [f"`{name}`", kind(field.annotation, prefix + name), default_of(field), field.description or ""]
            for name, field in section.model_fields.items()
        ]
        yield "\n\n".join(filter(None, [f"### {keys[section]}", inspect.cleandoc(section.__doc__ or "")]))
        yield table(["Key", "Takes", "Default", "Meaning"], rows)


def default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel) and not (value := value.model_dump(exclude_defaults=True)):
        return "its defaults"
    return "" if value in (None, "", [], {}) else f"`{json.dumps(value)}`"


def summary(thing: Any) -> str:
    if thing.__module__.startswith("trl"):
        return "TRL's own."
    text = (thing.__doc__ or "").strip().partition("\n\n")[0]
    return "" if text.startswith(f"{getattr(thing, '__name__', '')}(") else text  # a dataclass makes up its own


def table(header: list[str], rows: Any) -> str:
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
