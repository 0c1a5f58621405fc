"""Text files in the encodings and line endings that editors and spreadsheets write."""

import codecs
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from rlprm.errors import UserError

logger = logging.getLogger(__name__)

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
# In Windows-1252, a word's accented last letter and the punctuation after it can spell a character of UTF-8 by chance.
# Only those that spell a rare one are listed, so that a stray name in UTF-8 is not taken for them.
_CHANCE_UTF8 = re.compile(
    "(?<=[A-Za-zÀ-ÿ])(?:[ÉÍÓÚß][\u2018\u2019“”…\u2013—\xa0«»®]|[àèé](?:\xa0»|…”))".encode("cp1252")
)
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")


def read_text(path: str | Path) -> str:
    """The text of a UTF-8, UTF-16 or Windows-1252 file, with no byte-order mark and with "\\n" ending its lines."""
    data = read_bytes(path)
    encoding = _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UserError(f"{path}, line {line}: cannot be read as {encoding} text. Save the file as UTF-8.") from None
    if "\0" in text:
        raise UserError(f"{path}: this is not a text file. Unpack or export it, and save it as UTF-8.")
    if encoding == "windows-1252":
        logger.warning("%s is not UTF-8, so it is read as Windows-1252.", path)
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


def files_in(folder: Path, suffixes: Collection[str], depth: int | None = None) -> Iterator[Path]:
    """In a fixed order, without hidden ones and the lock files of Office."""
    for parent, folders, names in os.walk(folder):
        is_deepest = len(Path(parent).parts) - len(folder.parts) == depth
        folders[:] = [] if is_deepest else sorted(name for name in folders if not is_hidden(name))
        files = (Path(parent, name) for name in sorted(names) if not is_hidden(name))
        yield from (file for file in files if file.suffix.lower() in suffixes and file.is_file())


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows itself by the zero beside its first character, which is ASCII in JSON and YAML.
    if len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    with suppress(UnicodeDecodeError):
        data.decode("utf-8")
        return "utf-8"
    # A file that holds some UTF-8 is damaged, and is refused.
    holds_utf8 = not _CHANCE_UTF8.sub(b" ", data).decode("utf-8", errors="ignore").isascii()
    return "utf-8" if holds_utf8 else "windows-1252"


def printable(text: str) -> str:
    """On one line, with nothing that a terminal would take for a command."""
    return "".join(each if each.isprintable() else " " if each.isspace() else ascii(each)[1:-1] for each in text)


def markdown_literal(text: str) -> str:
    """On one line, and shown as it is written: no markup, table cell, formula or link comes of it."""
    return _MARKDOWN_SIGNS.sub(lambda sign: f"\\{sign[0]}", printable(text))
