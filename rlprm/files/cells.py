"""Lists and objects that were written into a single cell."""

import ast
import json
import re
from typing import Any

from rlprm.errors import UserError

_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_LATEX = re.compile(r"(?<!\\)\\(?:frac|times|text|theta|beta|begin|boxed|right|neq)")
_OPENS_STRUCTURE = re.compile(r"""\[\s*[\]'"]|\[?\s*\{\s*['"]""")


def structure_in(cell: str, where: str, of_text: bool = False) -> Any:
    """Its JSON, or Python as pandas writes it; otherwise the cell. With `of_text`, "[0, 1]" is no list."""
    is_bracketed = cell[:1] + cell[-1:] in ("[]", "{}")
    if not is_bracketed or (of_text and not _OPENS_STRUCTURE.match(cell)):
        return cell
    if _LATEX.search(cell):
        raise UserError(
            f"{where}: a backslash in {cell:.60} would be read as an escape. Double it, or write an item a line."
        )
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    # NumPy leaves out the commas, and Python would join the strings.
    if re.search(r"\x00\s*\x00", _STRING.sub("\0", cell)):
        raise UserError(f"{where}: the list {cell:.60} has no commas between its items. Write it as JSON.")
    try:
        return json.loads(json.dumps(ast.literal_eval(cell)))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return cell
