"""Where the files that a recipe names are looked for. It is the same under every launcher."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from rlprm.errors import UserError, suggest
from rlprm.files.bundled import BUNDLED
from rlprm.settings import Settings

_MODEL_KEYS = ("model", "backbone", "embedder")

Section = TypeVar("Section", bound=Settings)


@dataclass(frozen=True)
class RecipePaths:
    recipes: tuple[Path, ...] = ()
    """The recipe's file, then those that it extends."""

    def find(self, name: str, kind: str) -> Path | None:
        """A preset or plug-in, where `kind` is the folder that holds its like, such as "rewards"."""
        return next((path.resolve() for folder in self._folders(kind) if (path := folder / name).is_file()), None)

    def find_yaml(self, name: str, kind: str) -> Path | None:
        """A file that is not the recipe itself: `outcome.yaml` may be a recipe that uses the preset `outcome`."""
        file = Path(name if name.endswith((".yaml", ".yml")) else f"{name}.yaml").expanduser()
        paths = ((folder / file).resolve() for folder in self._folders(kind))
        return next((path for path in paths if path.is_file() and path not in self.recipes), None)

    def require_yaml(self, name: str, kind: str) -> Path:
        if found := self.find_yaml(name, kind):
            return found
        bundled = [path.stem for path in (BUNDLED / kind).glob("*.yaml")]
        within = f"{self.recipes[-1]}: there" if self.recipes else "There"
        raise UserError(f"{within} is no file '{name}', nor is it among the bundled {kind}. {suggest(name, bundled)}")

    def data(self, name: str) -> str:
        """An absolute path if the name is a file or folder, which is looked for in the working folder first."""
        for folder in (Path.cwd(), *(recipe.parent for recipe in self.recipes), BUNDLED):
            if name and (path := folder / Path(name).expanduser()).exists():
                return str(path.resolve())
        return name

    def model(self, name: str) -> str:
        """As `data`, but a path that works as it stands is kept: cached PRMs and unfinished runs are known by it."""
        return name if Path(name).exists() else self.data(name)

    def models(self, section: Section) -> Section:
        """With `model` applied to the models that it names, at any depth. What an endpoint serves is no path."""
        found: dict[str, Any] = {}
        for key, value in section:
            if isinstance(value, Settings):
                found[key] = self.models(value)
            elif key in _MODEL_KEYS and not getattr(section, "endpoint", None):
                found[key] = self.model(value)
        return section.model_copy(update=found)

    def plugin(self, reference: str) -> str:
        """The reference with an absolute path, if it names a file or a module that lies beside the recipe."""
        module, colon, name = reference.rpartition(":")
        file = module if module.endswith(".py") else f"{module}.py"
        found = self.find(str(Path(file).expanduser()), "rewards") if colon else None
        if found is None and module.endswith(".py"):
            raise UserError(f"'{reference}' names a file that is not beside the recipe or in the working folder.")
        return reference if found is None else f"{found}:{name}"

    def _folders(self, kind: str) -> Iterator[Path]:
        for recipe in self.recipes:
            yield from (recipe.parent / kind, recipe.parent.parent / kind, recipe.parent)
        yield from (Path.cwd(), BUNDLED / kind)


def is_recipe(source: str) -> bool:
    is_bundled = not Path(source).exists() and RecipePaths().find_yaml(source, "recipes") is not None
    return source.endswith((".yaml", ".yml")) or is_bundled
