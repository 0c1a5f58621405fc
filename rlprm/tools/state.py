"""What a function shares with its program, which decides how it can be stopped."""

import dis
import gc
import re
import sys
from collections.abc import Iterator
from numbers import Number
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType

_CONSTANTS = (str, bytes, Number, NoneType, re.Pattern, range)
_DEEPEST = 4
_STATEFUL_MODULES = {"random"}  # a fork seeds it afresh, so that a run would not repeat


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


def holds_connection(value: object, depth: int = _DEEPEST) -> bool:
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
    return hasattr(type(value), "close") or (depth > 0 and any(holds_connection(part, depth - 1) for part in parts))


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
