"""A Python function as a tool, and the search tool."""

import dis
import gc
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from numbers import Number
from pathlib import Path
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.knowledge.contexts import split_paragraphs
from rlprm.knowledge.retrieval import Index
from rlprm.types import Problem, Query

_CONSTANTS = (str, bytes, Number, NoneType, re.Pattern, range)
_DEEPEST = 4
_STATEFUL_MODULES = {"random"}  # a fork seeds it afresh, so that a run would not repeat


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
        self.may_block = _holds_connection(function)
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


class Search(Tool):
    """BM25 over a knowledge base or, without one, over the lines and table rows of each problem's context."""

    def __init__(self, knowledge: str | Path | None = None, results: int = 2) -> None:
        super().__init__(search)
        self._knowledge = None if knowledge is None else Index(load_knowledge(knowledge))
        self._results = results

    def check(self, problems: Sequence[Problem]) -> None:
        if self._knowledge is None and not any(problem.query.context for problem in problems):
            raise UserError("The search tool has nothing to search. Give it `knowledge`, or the data a `context`.")

    def call(self, query: Query, arguments: Mapping[str, Any]) -> str:
        index = self._knowledge or _own_passages(query.context)
        if not (found := index.search(str(arguments["query"]), self._results, query.document)):
            raise LookupError("nothing found")
        return "\n".join(passage.text for passage in found)


def search(query: str) -> None:
    """Finds passages in the documents.

    Args:
        query: Words to look for.
    """


@lru_cache(maxsize=256)
def _own_passages(context: str) -> Index:
    return Index(split_paragraphs(context))


AnyTool = Tool | Callable[..., Any]


def as_tools(tools: Sequence[AnyTool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for given in tools:
        tool = given if isinstance(given, Tool) else Tool(given)
        if named.setdefault(tool.name, tool) is not tool:
            raise UserError(f"Two tools are called '{tool.name}'. Rename or remove one.")
    return named


def is_stateless(value: object, seen: frozenset[object] = frozenset()) -> bool:
    """Whether all that it refers to is constants, the standard library, and functions of which the same is true.

    Anything else may be changed by a call, for the rest of the program to read, or may not survive a fork, as a
    connection, torch's threads and CUDA do not.
    """
    match value:
        case ModuleType():
            return _is_standard(value.__name__)
        case tuple() | frozenset():
            return all(is_stateless(item, seen) for item in value)
        case BuiltinFunctionType():
            return is_stateless(value.__self__, seen)
        case type() | FunctionType() if _is_standard(value.__module__ or "") and not hasattr(value, "__wrapped__"):
            return True
        case FunctionType():
            return value in seen or all(is_stateless(each, seen | {value}) for each in _references(value))
    return isinstance(value, _CONSTANTS)


def _holds_connection(value: object, depth: int = _DEEPEST) -> bool:
    """Whether it refers to something that can be closed, such as a database connection or a client."""
    match value:
        case ModuleType() | type():
            return False
        case MethodType():
            parts = [value.__self__, value.__func__]
        case FunctionType():
            parts = list(_references(value))
        case CellType():
            parts = gc.get_referents(value)  # its contents, if it has any yet
        case _:
            parts = list(getattr(value, "__dict__", {}).values())
    return hasattr(type(value), "close") or (depth > 0 and any(_holds_connection(part, depth - 1) for part in parts))


def _references(function: FunctionType) -> Iterator[object]:
    """With the function's globals or closure as a whole, where it assigns to them or imports more than is standard."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from (*(function.__closure__ or ()), *vars(function).values())
    for operation, name in _instructions(function.__code__):
        if operation == "LOAD_GLOBAL":
            yield function.__globals__.get(name)
        elif operation == "STORE_GLOBAL" or (operation == "IMPORT_NAME" and not _is_standard(name)):
            yield function.__globals__


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)
        else:
            yield instruction.opname, instruction.argval


def _is_standard(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package not in _STATEFUL_MODULES
