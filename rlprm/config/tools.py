"""The `tools` and `environment` sections of a recipe, and building what they name."""

from functools import cached_property, partial
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rlprm.plugins import load_plugin
from rlprm.rollout.environments import Environments, EnvironmentSettings
from rlprm.rollout.toolbox import ToolSettings
from rlprm.settings import Settings
from rlprm.tools.base import Search, Tool, as_tools
from rlprm.tools.calculator import calculator

AsList = BeforeValidator(lambda value: value if isinstance(value, list | tuple | None) else [value])


class SearchToolSpec(Settings):
    knowledge: str | None = None
    """A knowledge base. Without one, each problem's own context is searched."""
    results: int = Field(default=2, gt=0)


class ToolsSpec(ToolSettings):
    use: Annotated[list[str], AsList, Field(min_length=1)]
    """calculator, search, or a function as `file.py:name` or `module:name`."""
    search: SearchToolSpec = SearchToolSpec()

    @model_validator(mode="after")
    def _search_is_used(self) -> Self:
        if self.search != SearchToolSpec() and "search" not in self.use:
            raise ValueError("`search` has settings but is not in `use`")
        return self


def build_tools(spec: ToolsSpec | None) -> list[Tool]:
    return list(as_tools([_build_tool(name, spec) for name in spec.use]).values()) if spec else []


def _build_tool(name: str, spec: ToolsSpec) -> Any:
    if name == "search":
        return Search(spec.search.knowledge, spec.search.results)
    return calculator if name == "calculator" else load_plugin(name, "tool", ("calculator", "search"))


class EnvironmentSpec(EnvironmentSettings):
    """Its settings also hold for any `tools` beside it."""

    use: str | dict[str, str]
    """A class or a factory, as `file.py:name` or `module:name`; or several, by the names in an `environment` column."""
    options: dict[str, Any] = {}
    """Keywords for it."""

    @property
    def references(self) -> list[str]:
        return [self.use] if isinstance(self.use, str) else list(self.use.values())

    @cached_property
    def built(self) -> Environments:
        """On first use, so that reading a saved recipe runs no code."""
        factories = [load_plugin(each, "environment") for each in self.references]
        factories = [partial(each, **self.options) if self.options and callable(each) else each for each in factories]
        return Environments(
            factories[0] if isinstance(self.use, str) else dict(zip(self.use, factories, strict=True)), self
        )
