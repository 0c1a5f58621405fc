"""The `tools` section of a recipe, and building what it names."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from rlprm.config.paths import RecipePaths
from rlprm.plugins import load_plugin
from rlprm.rollout.toolbox import ToolSettings
from rlprm.settings import Settings
from rlprm.tools.base import Search, Tool, as_tools
from rlprm.tools.calculator import calculator

_BUILT_IN = ("calculator", "search")


class SearchToolSpec(Settings):
    knowledge: str | None = None
    """A knowledge base. Without one, each problem's own context is searched."""
    results: int = Field(default=2, gt=0)


class ToolsSpec(ToolSettings):
    use: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v), Field(min_length=1)]
    """calculator, search, or a function as `file.py:name` or `module:name`."""
    search: SearchToolSpec = SearchToolSpec()

    @model_validator(mode="before")
    @classmethod
    def _names_alone(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _search_is_used(self) -> Self:
        if self.search != SearchToolSpec() and "search" not in self.use:
            raise ValueError("`search` has settings but is not in `use`")
        return self

    def located(self, paths: RecipePaths) -> Self:
        """With absolute paths, so that a saved recipe runs from anywhere."""
        search = self.search.model_copy(
            update={"knowledge": self.search.knowledge and paths.data(self.search.knowledge)}
        )
        return self.model_copy(update={"use": [*map(paths.plugin, self.use)], "search": search})


def build_tools(spec: ToolsSpec | None) -> list[Tool]:
    return list(as_tools([_build(name, spec) for name in spec.use]).values()) if spec else []


def _build(name: str, spec: ToolsSpec) -> Any:
    if name in _BUILT_IN:
        return calculator if name == "calculator" else Search(spec.search.knowledge, spec.search.results)
    return load_plugin(name, "tool", _BUILT_IN)
