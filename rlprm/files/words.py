"""The words of a PDF or a text file with their positions, gathered into lines and cells."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from more_itertools import split_when

from rlprm.errors import UserError
from rlprm.files.numbers import CLOSING, CURRENCY, is_amount, is_figure
from rlprm.files.text import read_bytes, reading_as

logger = logging.getLogger(__name__)

# Gaps, as shares of the type's size. A space is about a quarter, and justified text stretches it.
_LETTER_GAP, _FIGURE_GAP, _CELL_GAP, _COLUMN_GAP = 0.15, 0.4, 0.8, 1.8
_TYPED_WIDTH = 0.39  # of a character in a text file, so that one space parts no cells, and three part any
_SLANT = 0.25  # of a quarter turn; italics lean less, and watermarks more
_LONGEST_MARK = 6
_LINE_END_HYPHENS = {0x02: "-", 0xAD: "-", 0xFFFE: "-"}

LIST_MARK = re.compile(r"[-*+\u2022\u25aa\u25cf\u25e6\u2013]|#+|\(?(?:\d\d?|[a-z])[.)]")
_LEADERS = re.compile(r"\.{3,}|\u2026+|[-=_]{4,}|(?<!\S)\.(?!\S)")


@dataclass(frozen=True, slots=True)
class Box:
    """Some text, and where it stands."""

    text: str
    left: float
    right: float
    base: float
    """Down from the top of the page."""
    size: float

    @property
    def centre(self) -> float:
        return (self.left + self.right) / 2

    def joined(self, other: "Box", separator: str = " ") -> "Box":
        return replace(self, text=self.text + separator + other.text, right=other.right)


Line = list[Box]
"""Its cells, from the left."""
Page = TypeVar("Page")
_SPACE = Box(" ", 0, 0, 0, 1)


def _split_words(text: str) -> Iterator[re.Match[str]]:
    """Without the dots that lead from a label to its figure, and without typed rules."""
    return re.finditer(r"\S+", _LEADERS.sub(lambda dots: " " * len(dots[0]), text))


def typed_words(lines: Iterable[str]) -> list[Box]:
    """Of plain text, in which all characters have one width."""
    return [
        Box(word[0], word.start() * _TYPED_WIDTH, word.end() * _TYPED_WIDTH, number, 1)
        for number, line in enumerate(line for line in lines if not line.strip() or any(_split_words(line)))
        for word in _split_words(line)
    ]


def lines_of(words: Iterable[Box]) -> list[Line]:
    rows: list[list[Box]] = []
    for word in sorted(words, key=lambda word: word.base):
        if not rows or word.base - rows[-1][0].base > 0.35 * word.size:
            rows.append([])
        rows[-1].append(word)
    return [_cells(_with_signs(sorted(row, key=lambda word: word.left))) for row in rows]


def text_of(line: Line) -> str:
    return " ".join(cell.text for cell in line)


def is_row(line: Line) -> bool:
    """Whether its gaps are a table's, and not those of loose prose or of a list."""
    has_figure = any(is_figure(cell.text) for cell in line[1:])
    cells = line[1:] if LIST_MARK.fullmatch(line[0].text) or line[0].text.isdecimal() else line
    return has_figure or any(b.left - a.right > _COLUMN_GAP * a.size for a, b in pairwise(cells))


def _with_signs(words: list[Box]) -> list[Box]:
    """Statements set "$" at a column's left edge, and ")" or "%" past its right."""
    signs_follow = bool(CURRENCY.fullmatch(words[-1].text))
    whole = words[:1]
    for word in words[1:]:
        closes = CLOSING.fullmatch(word.text) or (signs_follow and CURRENCY.fullmatch(word.text))
        opens = CURRENCY.fullmatch(whole[-1].text) or whole[-1].text == "("
        is_near = word.left - whole[-1].right < _COLUMN_GAP * word.size
        if (closes and is_near and is_amount(whole[-1].text)) or (opens and is_figure(word.text)):
            whole[-1] = whole[-1].joined(word, "")
        else:
            whole.append(word)
    return whole


def _cells(words: list[Box]) -> Line:
    def are_apart(first: Box, second: Box) -> bool:
        gap = (second.left - first.right) / first.size
        if gap > _CELL_GAP or not (is_figure(first.text) and is_figure(second.text)):
            return gap > _CELL_GAP
        return gap > _FIGURE_GAP or bool(CURRENCY.match(second.text) and CURRENCY.match(first.text))

    return [replace(run[0], text=text_of(run), right=run[-1].right) for run in split_when(words, are_apart)]


def read_pdf_words(path: Path) -> list[list[Box]]:
    """A list for each page; text that is turned makes a page of its own."""
    return [words for page in _read_pdf(path, _upright_words) for words in page]


def read_pdf_text(path: Path) -> list[str]:
    """Each page's text, in the order in which the file holds it. PDFium marks a hyphen at a line's end by U+FFFE."""
    return _read_pdf(path, lambda text: text.get_text_range().replace("\ufffe", "-\n").strip())


def _read_pdf(path: Path, read_page: Callable[[Any], Page]) -> list[Page]:
    from pypdfium2 import PdfDocument

    pages = []
    with reading_as("a PDF", path, "Save it again, with no password."), PdfDocument(read_bytes(path)) as document:
        for page in document:
            pages.append(read_page(page.get_textpage()))
            page.close()
    blank = [str(number) for number, page in enumerate(pages, start=1) if not page]
    if len(blank) == len(pages):
        raise UserError(f"{path}: it holds no text, so it may be a scan. Run OCR on it.")
    if blank:
        logger.warning("%s: no text on page %s. If that is a scan, run OCR on it.", path, ", ".join(blank))
    return pages


def _upright_words(text: Any) -> list[list[Box]]:
    from pypdfium2 import raw

    rectangle = raw.FS_RECTF()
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
        for word in _split_words("".join(letter.text for letter in run)):
            first = run[word.start()]
            yield Box(word[0], first.left, run[word.end() - 1].right, first.base, first.size)
