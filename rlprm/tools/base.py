"""A Python function as a tool."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rlprm.errors import UserError
from rlprm.tools.state import holds_connection, is_stateless
from rlprm.types import Problem, Query


class Tool:
    """As in TRL, the policy learns of a function from its name, type hints and Google-style docstring."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not inspect.isroutine(function):
            raise UserError(f"{function!r:.80} is not a tool. Give a function or a method.")
        try:
            self.schema: dict[str, Any] = get_json_schema(function)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise UserError(
                f"The tool '{function.__name__}' cannot be described to the policy: {str(error).rstrip('.')}. "
                "Give it type hints, and a docstring with an `Args:` section."
            ) from None
        self._function = function
        self.name: str = self.schema["function"]["name"]
        self.parameters: dict[str, Any] = self.schema["function"]["parameters"]["properties"]
        self.is_async = inspect.iscoroutinefunction(function)
        self.has_state = type(self) is not Tool or not is_stateless(function)
        """If so, its calls must run in this process."""
        self.may_block = holds_connection(function)
        """A driver's wait may ignore signals."""

    def check(self, problems: Sequence[Problem]) -> None:
        """Raise `UserError` if the tool cannot serve these problems."""

    def objection(self, arguments: Mapping[str, Any]) -> str | None:
        """Why a call with these arguments is malformed; None if it is not."""
        try:
            inspect.signature(self._function).bind(**arguments)
        except TypeError as error:
            return str(error)
        return None

    def call(self, query: Query, arguments: Mapping[str, Any]) -> Any:
        return self._function(**arguments)


AnyTool = Tool | Callable[..., Any]


def as_tools(tools: Sequence[AnyTool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for given in tools:
        tool = given if isinstance(given, Tool) else Tool(given)
        if named.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are called '{tool.name}'. Rename or remove one.")
    return named
