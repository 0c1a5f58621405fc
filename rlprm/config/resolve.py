"""A recipe's fields before they are checked, and where the files that it names are looked for.

Later wins: presets, the recipes that it extends, the file, the flags.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import peekable

from rlprm.errors import UserError, suggest
from rlprm.files.text import BUNDLED
from rlprm.files.yaml import parse_yaml_value, read_yaml
from rlprm.settings import Settings

Fields = dict[str, Any]

# Keys whose text is short for a mapping with this one field.
_SHORTHANDS = {
    "credit": "rule",
    "trainer": "preset",
    "tools": "use",
    "environment": "use",
    "server": "url",
} | dict.fromkeys(("train", "validation", "eval"), "source")
_ONLY_IN_RECIPES = {"launch", "extends", "model", "data", "rewards", "trainer"}
_SPLITS = ("data.train", "data.validation", "data.eval")
# The endings of the keys that name a file or a folder, and of those that name a plug-in.
_FILE_KEYS = (".model", ".source", ".documents", ".knowledge", ".path", ".labels", ".sampled.teacher")
_PLUGIN_KEYS = (".use", ".steps.split")
# A relative path that works is kept in these, since stored searches and cached PRMs are known by it.
_BASE_MODEL_KEYS = (".backbone", ".embedder", ".critic_model", ".labels.judge.model")


@dataclass(frozen=True)
class RecipePaths:
    """Files are looked for near these, in the same way under every launcher."""

    recipes: tuple[Path, ...] = ()
    """The recipe's file, then those that it extends."""

    def locate(self, value: Any, key: str = "") -> Any:
        """A recipe, or any part of one, with absolute paths, so that a saved recipe runs from anywhere."""
        if isinstance(value, Settings) and not getattr(value, "is_generated", False):  # whose source is no path
            served = {"model", "teacher"} if getattr(value, "endpoint", None) else set()  # a name, and no path
            names = type(value).model_fields.keys() - served
            return value.model_copy(update={name: self.locate(getattr(value, name), f"{key}.{name}") for name in names})
        if key == ".environment.use" and isinstance(value, dict):
            return {name: self.locate(each, key) for name, each in value.items()}
        if key == ".trainer":
            return {name: self.locate(each, f"{key}.{name}") for name, each in value.items()}
        if isinstance(value, list):
            return [self.locate(each, key) for each in value]
        if not isinstance(value, str):
            return value
        if key.endswith(_BASE_MODEL_KEYS):
            return value if Path(value).exists() else self.find_data(value)
        if key.endswith(_PLUGIN_KEYS):
            return self._find_plugin(value)
        return self.find_data(value) if key.endswith(_FILE_KEYS) else value

    def find_data(self, name: str) -> str:
        """An absolute path if the name is a file or folder, which is looked for in the working folder first."""
        for folder in (Path.cwd(), *(recipe.parent for recipe in self.recipes), BUNDLED):
            if name and (path := folder / Path(name).expanduser()).exists():
                return str(path.resolve())
        return name

    def find_yaml(self, name: str, kind: str) -> Path | None:
        """A preset or another recipe. `kind` is the folder that holds such files, such as "rewards"."""
        found = self._find(name if name.endswith((".yaml", ".yml")) else f"{name}.yaml", kind)
        if kind in ("trainers", "rewards"):  # a user's recipe may well be called grpo.yaml or outcome.yaml
            found = (file for file in found if _ONLY_IN_RECIPES.isdisjoint(read_yaml(file)))
        return next(found, None)

    def require_yaml(self, name: str, kind: str) -> Path:
        if found := self.find_yaml(name, kind):
            return found
        bundled = [path.stem for path in (BUNDLED / kind).glob("*.yaml")]
        within = f"{self.recipes[-1]}: there" if self.recipes else "There"
        raise UserError(f"{within} is no file '{name}', nor is it among the bundled {kind}. {suggest(name, bundled)}")

    def _find_plugin(self, reference: str) -> str:
        """The reference with an absolute path, if it names a file or a module that lies beside the recipe."""
        module, colon, name = reference.rpartition(":")
        files = self._find(module if module.endswith(".py") else f"{module}.py", "rewards")
        found = next(files, None) if colon else None
        if found is None and module.endswith(".py"):
            raise UserError(f"'{reference}' names a file that is not beside the recipe or in the working folder.")
        return reference if found is None else f"{found}:{name}"

    def _find(self, name: str, kind: str) -> Iterator[Path]:
        """The files of that name, nearest first, but never the recipe itself."""
        near = [folder for own in self.recipes for folder in (own.parent / kind, own.parent.parent / kind, own.parent)]
        paths = ((folder / Path(name).expanduser()).resolve() for folder in (*near, Path.cwd(), BUNDLED / kind))
        return (path for path in paths if path.is_file() and path not in self.recipes)


def is_recipe(source: str) -> bool:
    is_bundled = not Path(source).exists() and RecipePaths().find_yaml(source, "recipes") is not None
    return source.endswith((".yaml", ".yml")) or is_bundled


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


def read_recipe(source: str | Fields, overrides: Mapping[str, Any]) -> tuple[Fields, RecipePaths]:
    """From a file, a bundled recipe's name or ready fields, with the overrides applied and the presets inlined."""
    fields, paths = _read_files(source) if isinstance(source, str) else (source, RecipePaths())
    has_environment = fields.get("environment") or any(key.startswith("environment") for key in overrides)
    fields.setdefault("rewards", ["environment" if has_environment else "outcome"])
    for key, value in overrides.items():
        # Rewards take their names from their presets, and an override may go by name.
        fields["rewards"] = _expand_rewards(fields["rewards"], paths)
        _override(fields, key.split("."), value, f"--{key}")
    fields["rewards"] = _expand_rewards(fields["rewards"], paths)
    if isinstance(trainer := spelt_out("trainer", fields.get("trainer") or {}), dict):
        fields["trainer"] = _expand({"preset": "grpo", **trainer}, "trainers", paths)
    return fields, paths


def nest(overrides: Mapping[str, Any]) -> Fields:
    """From {"a.b": 1} to {"a": {"b": 1}}."""
    fields: Fields = {}
    for key, value in overrides.items():
        _override(fields, key.split("."), value, f"--{key}")
    return fields


def _read_files(name: str) -> tuple[Fields, RecipePaths]:
    files = [Path(name).resolve() if Path(name).is_file() else RecipePaths().require_yaml(name, "recipes")]
    fields: Fields = {}
    for file in files:  # which grows by each file's parent
        own = read_yaml(file)
        if (line := own.pop("launch", "")) and "rlprm.launch(__file__)" not in str(line):
            raise UserError(f"{file}: `launch` is the line that makes a recipe a script. Copy it from a bundled one.")
        if (name_of_parent := own.pop("extends", None)) is not None:
            # It is looked for from this file alone, so a recipe may extend the bundled one of its own name.
            parent = RecipePaths((file,)).require_yaml(str(name_of_parent), "recipes")
            if parent in files:
                raise UserError(f"{file}: `extends` leads back to {parent}. Remove one of them.")
            files.append(parent)
        fields = _merge(own, fields)
    return fields, RecipePaths(tuple(files))


def _merge(base: Fields, changes: Fields) -> Fields:
    """Mappings merge key by key; anything else, a list included, is replaced."""
    merged = dict(base)
    for key, value in changes.items():
        before = None if _names_plugin_rule(key, value) else spelt_out(key, base.get(key))
        merged[key] = _merge(before, value) if isinstance(value, dict) and isinstance(before, dict) else value
    return merged


def _names_plugin_rule(key: Any, keys_under: Any) -> bool:
    """A user's credit rule takes the place of a preset's, with that one's settings."""
    return key == "credit" and isinstance(keys_under, dict | list) and "use" in keys_under


def spelt_out(key: Any, value: Any) -> Any:
    """The mapping that a section's short form stands for."""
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
    if isinstance(node, list) and path == ["encoding"]:  # it holds for each source of a split
        sources = (each if isinstance(each, dict) else {"source": each} for each in node)
        node[:] = [source | {"encoding": value} for source in sources]
        return
    key: Any = _position(node, path[0], flag) if isinstance(node, list) else path[0]
    if len(path) == 1:
        node[key] = value
        return
    child = spelt_out(key, node[key] if isinstance(node, list) else node.get(key))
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
