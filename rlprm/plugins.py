"""Users' rewards, credit rules, step splitters and tools, by `file.py:object`, `module:object` or entry point."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from functools import cache, partial, reduce
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from rlprm.errors import UserError, suggest


def load_plugin(reference: str, kind: str, built_in: Iterable[str] = ()) -> Any:
    """A bare name is an entry point of the `kind`'s group: "credit rule" has `rlprm.credit_rules`."""
    module_name, colon, name = reference.rpartition(":")
    if not colon:
        installed = entry_points(group=f"rlprm.{kind.replace(' ', '_')}s")
        if name in installed.names:
            return installed[name].load()
        raise UserError(
            f"There is no {kind} '{name}'. {suggest(name, [*installed.names, *built_in])} Name one of your own as "
            "`file.py:object` or `module:object`."
        )
    is_file = module_name.endswith(".py")
    try:
        module = _import_file(Path(module_name).resolve()) if is_file else import_module(module_name)
    except (ImportError, SyntaxError, FileNotFoundError) as error:
        raise UserError(f"Cannot import '{reference}': {error}. Correct or install that module.") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public = [known for known in vars(module) if not known.startswith("_")]
        raise UserError(f"{module_name} has no '{name}'. {suggest(name, public)}") from None


def with_options(target: Any, options: Mapping[str, Any], where: str) -> Any:
    """A class is built with the options, and a function has them bound."""
    if not inspect.isclass(target):
        if options and not callable(target):
            raise UserError(f"{where}: {target!r:.60} is built already, so it takes no `options`. Remove them.")
        return partial(target, **options) if options else target
    try:
        inspect.signature(target).bind(**options)
    except TypeError as error:
        raise UserError(f"{where}.options do not suit {target.__name__}: {error}.") from None
    try:
        return target(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{where}.options.{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def name_of(target: Any) -> str:
    """What logs and reports call a plug-in, given as a reference or as the object."""
    return target.rpartition(":")[2] if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)


@cache
def _import_file(path: Path) -> ModuleType:
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    spec = spec_from_file_location(f"rlprm_plugin_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
