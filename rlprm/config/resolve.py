"""A recipe's fields before they are checked. Later wins: presets, the recipes it extends, the file, the flags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from more_itertools import peekable

from rlprm.config.paths import RecipePaths
from rlprm.errors import UserError, suggest
from rlprm.files.yaml import parse_yaml_value, read_yaml

Fields = dict[str, Any]

# Keys whose text is short for a mapping with this one field.
_SHORTHANDS = {"credit": "rule", "trainer": "preset", "tools": "use", "server": "url"} | dict.fromkeys(
    ("train", "validation", "eval"), "source"
)
_SPLITS = ("data.train", "data.validation", "data.eval")


def parse_overrides(arguments: Sequence[str]) -> Fields:
    """From `--a.b VALUE` and `--a.b=VALUE`. A split takes several files, as a shell expands `*.csv`."""
    overrides = {}
    words = peekable(arguments)
    for word in words:
        key, has_value, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not all(key.split(".")):
            raise UserError(f"Cannot read '{word}'. Write an override as `--key.subkey VALUE`, after the recipe.")
        if not has_value and (value := next(words, "--")).startswith("--"):
            raise UserError(f"--{key} has no value. Write `--{key} VALUE`.")
        values = [value]
        while key in _SPLITS and not words.peek("--").startswith("--"):
            values.append(next(words))
        overrides[key] = [*map(parse_yaml_value, values)] if len(values) > 1 else parse_yaml_value(value)
    return overrides


def read_recipe(name: str, overrides: Mapping[str, Any]) -> tuple[Fields, RecipePaths]:
    paths = RecipePaths()
    fields: Fields = {}
    path: Path | None = Path(name).resolve() if Path(name).is_file() else paths.require_yaml(name, "recipes")
    while path is not None:
        paths = RecipePaths((*paths.recipes, path))
        own = read_yaml(path)
        _check_launch_line(own.pop("launch", ""), path)
        parent = own.pop("extends", None)
        fields = _merge(own, fields)
        path = None if parent is None else _parent(str(parent), paths)
    return finish_recipe(fields, overrides, paths), paths


def nest(overrides: Mapping[str, Any]) -> Fields:
    """From {"a.b": 1} to {"a": {"b": 1}}."""
    fields: Fields = {}
    for key, value in overrides.items():
        _override(fields, key.split("."), value, f"--{key}")
    return fields


def finish_recipe(fields: Fields, overrides: Mapping[str, Any], paths: RecipePaths) -> Fields:
    """Applies the overrides, and inlines the presets."""
    for key, value in overrides.items():
        # Rewards take their names from their presets, and an override may go by name.
        fields["rewards"] = _expand_rewards(fields.get("rewards", ["outcome"]), paths)
        _override(fields, key.split("."), value, f"--{key}")
    fields["rewards"] = _expand_rewards(fields.get("rewards", ["outcome"]), paths)
    trainer = fields.get("trainer") or {}
    trainer = {"preset": trainer} if isinstance(trainer, str) else trainer
    fields["trainer"] = (
        _expand({"preset": "grpo", **trainer}, "trainers", paths) if isinstance(trainer, dict) else trainer
    )
    return fields


def _parent(name: str, paths: RecipePaths) -> Path:
    """Looked for from the file that names it. A recipe may extend the bundled one of its own name."""
    parent = RecipePaths(paths.recipes[-1:]).require_yaml(name, "recipes")
    if parent in paths.recipes:
        raise UserError(f"{paths.recipes[-1]}: `extends` leads back to {parent}. Remove one of them.")
    return parent


def _check_launch_line(value: Any, path: Path) -> None:
    if value and "rlprm.launch(__file__)" not in str(value):
        raise UserError(f"{path}: `launch` is the line that makes a recipe a script. Copy it from a bundled recipe.")


def _merge(base: Fields, changes: Fields) -> Fields:
    """Mappings merge key by key; anything else, a list included, is replaced."""
    merged = dict(base)
    for key, value in changes.items():
        before = None if _names_plugin_rule(key, value) else _spelt_out(key, base.get(key))
        merged[key] = _merge(before, value) if isinstance(value, dict) and isinstance(before, dict) else value
    return merged


def _names_plugin_rule(key: Any, keys_under: Any) -> bool:
    """A user's credit rule takes the place of a preset's, with that one's settings."""
    return key == "credit" and isinstance(keys_under, dict | list) and "use" in keys_under


def _spelt_out(key: Any, value: Any) -> Any:
    is_short = key in _SHORTHANDS and (isinstance(value, str) or (key == "tools" and isinstance(value, list)))
    return {_SHORTHANDS[key]: value} if is_short else value


def _expand(section: Fields, kind: str, paths: RecipePaths) -> Fields:
    own = dict(section)
    preset = own.pop("preset", None)
    return own if preset is None else _merge(read_yaml(paths.require_yaml(str(preset), kind)), own)


def _expand_rewards(rewards: Any, paths: RecipePaths) -> Any:
    expanded = []
    for reward in rewards if isinstance(rewards, list) else [rewards]:
        if isinstance(reward, str):
            reward = {"preset" if paths.find_yaml(reward, "rewards") else "use": reward}
        if isinstance(reward, dict):
            origin = Path(str(reward["preset"])).stem if "preset" in reward else reward.get("use", "")
            reward = {"name": str(origin).rpartition(":")[2], **_expand(reward, "rewards", paths)}
        expanded.append(reward)
    return expanded


def _override(node: Any, path: list[str], value: Any, flag: str) -> None:
    key: Any = _position(node, path[0], flag) if isinstance(node, list) else path[0]
    if len(path) == 1:
        node[key] = value
        return
    child = _spelt_out(key, node[key] if isinstance(node, list) else node.get(key))
    if not isinstance(child, dict | list | None):
        raise UserError(f"{flag}: '{path[0]}' is a single value, with no keys under it. Set it whole.")
    node[key] = {} if child is None else child
    if _names_plugin_rule(key, path[1:2]):
        node[key] = {name: kept for name, kept in node[key].items() if name == "options"}
    _override(node[key], path[1:], value, flag)


def _position(items: list[Any], key: str, flag: str) -> int:
    """An item of a list goes by its name or its index."""
    names = [item.get("name") if isinstance(item, dict) else None for item in items]
    if key in names:
        return names.index(key)
    if key.isdecimal() and int(key) < len(items):
        return int(key)
    known = [str(name or index) for index, name in enumerate(names)]
    raise UserError(f"{flag}: the list has no item '{key}'. {suggest(key, known)}")
