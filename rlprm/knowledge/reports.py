"""A problem's report as passages, and cut down to those that its question needs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from string import ascii_letters, digits, punctuation

import numpy as np

from rlprm.knowledge.retrieval import Index
from rlprm.knowledge.tables import Row, is_table_line, read_table
from rlprm.types import Passage

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+(?=[\"“(]?[A-Z])")
_ABBREVIATION = re.compile(r"(?:\b[A-Za-z]|\b(?:Inc|Corp|Co|Ltd|No|Mr|Mrs|Ms|Dr|St|vs|approx))\.$")
_AMOUNT = re.compile(r"[$€£]\s*\d|\d\s*%|\d\.\d|\d,\d{3}|\d (?:thousand|million|billion)|\b(?!19\d\d|20\d\d)\d{3,}")

# A question often needs figures that it does not name, such as a total. These shares of the best match's score favour
# them, and were chosen on the dev files of FinQA and TAT-QA with benchmarks/report_cutting.py.
_ROW_BONUS = 0.5
_AMOUNT_BONUS = 0.25


@dataclass(frozen=True, order=True)
class _Span:
    """A sentence or a table's line, as the report has it."""

    line: int
    sentence: int
    text: str
    table: int | None = None
    """The line on which its table starts."""


@dataclass(frozen=True)
class Piece:
    """A passage, and the spans that must be kept for it to be read."""

    passage: Passage
    spans: tuple[_Span, ...]
    row: Row | None = None

    @property
    def is_row(self) -> bool:
        return self.row is not None

    @property
    def table(self) -> int | None:
        """The line on which its table starts."""
        return self.spans[-1].table


class IndexedReport:
    """A report's sentences and rows, ready for many questions."""

    def __init__(self, pieces: Iterable[Piece]) -> None:
        self.pieces = list(pieces)
        self.texts = Index([piece.passage for piece in self.pieces])
        self.is_row = np.array([piece.is_row for piece in self.pieces], bool)
        self.has_amount = np.array([bool(_AMOUNT.search(piece.passage.text)) for piece in self.pieces])


@lru_cache(maxsize=16)
def _indexed(context: str) -> IndexedReport:
    return IndexedReport(pieces_of(context))


def split_report(context: str) -> list[Passage]:
    """A passage for each sentence, and one for each table row that carries the row's column headers."""
    return [piece.passage for piece in pieces_of(context)]


def split_paragraphs(context: str) -> list[Passage]:
    """A passage for each line of prose, whole, and one for each table row that carries the row's column headers."""
    lines = context.split("\n")
    passages: dict[int, Passage] = {}
    for piece in pieces_of(context):
        line = piece.spans[-1].line
        passages[line] = piece.passage if piece.is_row else Passage(f"report:{line + 1}", lines[line].strip())
    return list(passages.values())


def cut_report(question: str, context: str, max_chars: int) -> str:
    """At most `max_chars` characters: the sentences and rows nearest to the question, in order, with their headers."""
    if len(context) <= max_chars:
        return context
    report = _indexed(context)
    match = relative(report.texts.scores(question))
    relevance = match + _ROW_BONUS * report.is_row + _AMOUNT_BONUS * report.has_amount
    ranked = [report.pieces[index] for index in np.argsort(-relevance, kind="stable")]
    kept: set[_Span] = set()
    room = max_chars
    for piece in ranked:
        if len(piece.spans[-1].text) <= room and (size := len(_join(kept.union(piece.spans)))) <= max_chars:
            kept.update(piece.spans)
            room = max_chars - size
    if kept or not ranked:
        return _join(kept)
    return shorten(ranked[0].passage.text, max_chars)


def shorten(text: str, max_chars: int) -> str:
    """Ends between words, since part of a number would be a wrong number."""
    if len(text) <= max_chars:
        return text
    return text[: max_chars + 1].rstrip(ascii_letters + digits + punctuation)[:max_chars].rstrip()


def pieces_of(context: str) -> Iterator[Piece]:
    for is_table, group in groupby(enumerate(context.split("\n")), key=lambda item: is_table_line(item[1])):
        lines = list(group)
        if is_table:
            spans = [_Span(number, 0, line, table=lines[0][0]) for number, line in lines]
            for row in read_table([span.text for span in spans]):
                passage = Passage(f"report:{spans[row.position].line + 1}", row.text)
                yield Piece(passage, tuple(spans[position] for position in (*row.headers, row.position)), row)
        else:
            for number, line in lines:
                for count, text in enumerate(sentences_of(line), start=1):
                    yield Piece(Passage(f"report:{number + 1}.{count}", text), (_Span(number, count, text),))


def sentences_of(line: str) -> list[str]:
    sentences: list[str] = []
    for part in _SENTENCE_BREAK.split(line.strip()):
        if sentences and _ABBREVIATION.search(sentences[-1][-8:]):
            sentences[-1] += f" {part}"
        elif part:
            sentences.append(part)
    return sentences


def relative(scores: np.ndarray) -> np.ndarray:
    """As shares of the best."""
    return scores.astype(float) / (scores.max(initial=0) or 1)


def _join(spans: set[_Span]) -> str:
    parts = []
    previous = None
    for span in sorted(spans):
        if previous is not None:
            parts.append(_separator(previous, span))
        parts.append(span.text)
        previous = span
    return "".join(parts)


def _separator(before: _Span, after: _Span) -> str:
    if before.line == after.line:
        return " "
    # Two tables that the cut has brought together must not read as one.
    return "\n\n" if len({before.table, after.table} - {None}) == 2 else "\n"
