"""Finding and reading files, and showing the text that came from them safely."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlprm.errors import UserError

_PACKAGE = Path(__file__).resolve().parents[1]
BUNDLED = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
"""The project's own recipes, presets and data. A wheel has them inside the package, and a checkout beside it."""

HIDDEN = (".", "~$", "__MACOSX")
"""How the names of hidden files, Office's lock files and the like begin."""

_SET_ENCODING = ", or set `encoding`, such as cp1252 or utf-16 (with --encoding, or on its source in a recipe)"
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """With "\\n" ending each line. Leave out `encoding` where users cannot set one: the file must then be UTF-8."""
    data, name = read_bytes(path), encoding or "utf-8"
    remedy = f"Save it as UTF-8 text{_SET_ENCODING if encoding else ''}."
    try:
        text = data.decode(name).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(name, errors="replace").count("\n") + 1
        raise UserError(f"{path}, line {line}: this is not valid {name} text. {remedy}") from None
    except (LookupError, ValueError):
        raise UserError(f"{path}: '{name}' is not a known text encoding. {remedy}") from None
    if "\0" in text:
        raise UserError(f"{path}: it holds zero bytes, so it is UTF-16 or is not a text file. {remedy}")
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def read_bytes(path: str | Path) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path}: no such file. Check the path, which is relative to {Path.cwd()}.") from None
    except IsADirectoryError:
        raise UserError(f"{path}: this is a folder. Name a file in it.") from None
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its permissions.") from None


@contextmanager
def reading_as(kind: str, path: str | Path, remedy: str) -> Iterator[None]:
    """Explains a library's failure to read a file. Damaged files make libraries raise errors of every type."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        raise UserError(f"{path}: cannot be read as {kind} ({cause}). {remedy}") from error


def files_in(folder: Path, suffixes: Collection[str], depth: int | None = None) -> Iterator[Path]:
    """The files of those kinds that are not hidden, in a fixed order."""
    for parent, folders, names in os.walk(folder):
        is_deepest = len(Path(parent).parts) - len(folder.parts) == depth
        folders[:] = [] if is_deepest else sorted(name for name in folders if not name.startswith(HIDDEN))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith(HIDDEN))
        yield from (file for file in files if file.suffix.lower() in suffixes and file.is_file())


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would take for a command."""
    return "".join(each if each.isprintable() else " " if each.isspace() else ascii(each)[1:-1] for each in text)


def markdown_literal(text: str) -> str:
    """On one line, and shown as it is written: no markup, table cell, formula or link comes of it."""
    return _MARKDOWN_SIGNS.sub(lambda sign: f"\\{sign[0]}", printable(text))


def defuse(markers: re.Pattern[str], text: str) -> str:
    """Puts a zero-width space inside each match, so that the text cannot pass for markup."""
    return markers.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
