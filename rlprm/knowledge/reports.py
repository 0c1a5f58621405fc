"""A problem's report as passages, and cut down to those that its question needs."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from string import ascii_letters, digits, punctuation

from rlprm.knowledge.retrieval import Index
from rlprm.knowledge.tables import is_table_line, read_table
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
class _Piece:
    """A passage, and the spans that must be kept for it to be read."""

    passage: Passage
    spans: tuple[_Span, ...]

    @property
    def is_row(self) -> bool:
        return self.spans[-1].table is not None


def split_report(context: str) -> list[Passage]:
    """A passage for each sentence, and one for each table row that carries the row's column headers."""
    return [piece.passage for piece in _pieces(context)]


def split_paragraphs(context: str) -> list[Passage]:
    """A passage for each line of prose, whole, and one for each table row that carries the row's column headers."""
    lines = context.split("\n")
    passages: dict[int, Passage] = {}
    for piece in _pieces(context):
        line = piece.spans[-1].line
        passages[line] = piece.passage if piece.is_row else Passage(f"report:{line + 1}", lines[line].strip())
    return list(passages.values())


def cut_report(question: str, context: str, max_chars: int) -> str:
    """At most `max_chars` characters: the sentences and rows nearest to the question, in order, with their headers."""
    if len(context) <= max_chars:
        return context
    ranked = _rank(question, list(_pieces(context)))
    kept: set[_Span] = set()
    for piece in ranked:
        if len(_join(kept.union(piece.spans))) <= max_chars:
            kept.update(piece.spans)
    if kept or not ranked:
        return _join(kept)
    return _shorten(ranked[0].passage.text, max_chars)


def _shorten(text: str, max_chars: int) -> str:
    """Ends between words, since part of a number would be a wrong number."""
    if len(text) <= max_chars:
        return text
    return text[: max_chars + 1].rstrip(ascii_letters + digits + punctuation)[:max_chars].rstrip()


def _pieces(context: str) -> Iterator[_Piece]:
    for is_table, group in groupby(enumerate(context.split("\n")), key=lambda item: is_table_line(item[1])):
        lines = list(group)
        if is_table:
            spans = [_Span(number, 0, line, table=lines[0][0]) for number, line in lines]
            for row in read_table([span.text for span in spans]):
                passage = Passage(f"report:{spans[row.position].line + 1}", row.text)
                yield _Piece(passage, tuple(spans[position] for position in (*row.headers, row.position)))
        else:
            for number, line in lines:
                for count, text in enumerate(sentences_of(line), start=1):
                    yield _Piece(Passage(f"report:{number + 1}.{count}", text), (_Span(number, count, text),))


def sentences_of(line: str) -> list[str]:
    sentences: list[str] = []
    for part in _SENTENCE_BREAK.split(line.strip()):
        if sentences and _ABBREVIATION.search(sentences[-1][-8:]):
            sentences[-1] += f" {part}"
        elif part:
            sentences.append(part)
    return sentences


def _rank(question: str, pieces: Sequence[_Piece]) -> list[_Piece]:
    matches = Index([piece.passage for piece in pieces]).scores(question)
    best = max(matches, default=0) or 1
    worth = {
        piece: match / best + _ROW_BONUS * piece.is_row + _AMOUNT_BONUS * bool(_AMOUNT.search(piece.passage.text))
        for piece, match in zip(pieces, matches, strict=True)
    }
    return sorted(pieces, key=lambda piece: -worth[piece])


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
