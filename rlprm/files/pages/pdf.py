"""The words of a PDF, each with its place."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from more_itertools import split_when

from rlprm.errors import UserError
from rlprm.files.pages.lines import Box, split_words
from rlprm.files.text import read_bytes

logger = logging.getLogger(__name__)

_LETTER_GAP = 0.15  # as a share of the type's size
_SLANT = 0.25  # of a quarter turn; italics lean less, and watermarks more
_LONGEST_MARK = 6
_SPACE = Box(" ", 0, 0, 0, 1)
_LINE_END_HYPHENS = {0x02: "-", 0xAD: "-", 0xFFFE: "-"}


def read_pdf_words(path: Path) -> list[list[Box]]:
    """A list for each page; text that is turned makes a page of its own."""
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(read_bytes(path)) as document:
            pages = [_upright_words(page) for page in document]
    except pypdfium2.PdfiumError as error:
        raise UserError(f"{path}: cannot be read as a PDF. {error} Save it again, with no password.") from None
    blank = [str(number) for number, page in enumerate(pages, start=1) if not page]
    if len(blank) == len(pages):
        raise UserError(f"{path}: it holds no text, so it may be a scan. Run OCR on it.")
    if blank:
        logger.warning("%s: no text on page %s. If that is a scan, run OCR on it.", path, ", ".join(blank))
    return [words for page in pages for words in page]


def _upright_words(page: Any) -> list[list[Box]]:
    from pypdfium2 import raw

    text, rectangle = page.get_textpage(), raw.FS_RECTF()
    by_turns: dict[int, list[Box]] = defaultdict(list)
    letters: list[Box] = []
    for index in range(text.count_chars()):
        code = raw.FPDFText_GetUnicode(text.raw, index)
        character = _LINE_END_HYPHENS.get(code) or chr(code)
        if character.isspace():
            letters.append(_SPACE)
            continue
        turns = raw.FPDFText_GetCharAngle(text.raw, index) / (math.pi / 2)
        if character.isprintable() and abs(turns - round(turns)) < _SLANT:
            raw.FPDFText_GetLooseCharBox(text.raw, index, rectangle)
            left, bottom, right, top = rectangle.left, rectangle.bottom, rectangle.right, rectangle.top
            for _ in range(round(turns) % 4):
                left, bottom, right, top = -top, left, -bottom, right
            letters = by_turns[round(turns) % 4]
            letters.append(Box(character, left, right, -bottom, top - bottom or 1))
    page.close()
    return [_with_marks(words) for letters in by_turns.values() if (words := list(_words(letters)))]


def _with_marks(words: list[Box]) -> list[Box]:
    """A raised mark joins its word after a caret, so that the footnote 2 makes 15 neither 152 nor two figures."""
    usual = median(word.size for word in words)
    marks = [word for word in words if word.size < 0.9 * usual and len(word.text) <= _LONGEST_MARK]
    joined = {word: word for word in words}
    for mark in marks:
        for word in joined:
            rise, gap = (word.base - mark.base) / word.size, (mark.left - word.right) / word.size
            if _LETTER_GAP <= rise < 0.7 and -0.2 < gap < 0.4 and mark.size < 0.9 * word.size:
                joined[word] = joined[word].joined(joined.pop(mark, mark), "^")
                break
    return [*joined.values()]


def _words(letters: list[Box]) -> Iterator[Box]:
    def are_apart(last: Box, letter: Box) -> bool:
        is_level = abs(letter.base - last.base) < _LETTER_GAP * last.size
        return last is _SPACE or not is_level or not -1 < (letter.left - last.right) / last.size < _LETTER_GAP

    for run in split_when(letters, are_apart):
        for word in split_words("".join(letter.text for letter in run)):
            first = run[word.start()]
            yield Box(word[0], first.left, run[word.end() - 1].right, first.base, first.size)
