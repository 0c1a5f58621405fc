"""Loading users' rewards and tools by `module:object`, `file.py:object` or entry point."""

import sys
from functools import cache, reduce
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rlprm.errors import UserError, suggest
from rlprm.files.bundled import BUNDLED
from rlprm.pipeline.places import Places

ENTRY_POINTS = "rlprm.rewards"


def locate_plugin(reference: str, places: Places) -> str:
    """The reference with an absolute path, if it names a file or a module that lies beside the recipe."""
    module, colon, name = reference.rpartition(":")
    file = module if module.endswith(".py") else f"{module}.py"
    found = places.find(str(Path(file).expanduser()), "rewards") if colon else None
    if found is None and module.endswith(".py"):
        raise UserError(f"'{reference}' names a file that is not beside the recipe or in the working folder.")
    return reference if found is None else f"{found}:{name}"


def load_plugin(reference: str) -> Any:
    module_name, colon, name = reference.rpartition(":")
    if not colon:
        installed = entry_points(group=ENTRY_POINTS)
        if name in installed.names:
            return installed[name].load()
        known = [*installed.names, *(path.stem for path in (BUNDLED / "rewards").glob("*.yaml"))]
        raise UserError(
            f"There is no reward '{name}'. {suggest(name, known)} Name one of your own as `file.py:object` or "
            "`module:object`."
        )
    try:
        module = _import_file(Path(module_name)) if module_name.endswith(".py") else import_module(module_name)
    except (ImportError, SyntaxError) as error:
        raise UserError(f"Cannot import '{reference}': {error}. Correct or install that module.") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [known for known in vars(module) if not known.startswith("_")]
        raise UserError(f"{module_name} has no '{name}'. {suggest(name, public)}") from None


@cache
def _import_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec = spec_from_file_location(f"rlprm_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
