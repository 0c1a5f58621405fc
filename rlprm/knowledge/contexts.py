"""A problem's context as passages, and two ways of cutting it down to what its question needs without seeing gold."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from itertools import groupby, pairwise
from string import ascii_letters, digits, punctuation

import numpy as np
from more_itertools import split_after
from pydantic import Field

from rlprm.arithmetic import CONSTANT, GROUPED
from rlprm.knowledge.retrieval import Index, tokenize
from rlprm.knowledge.tables import TableRow, is_table_line, table_rows, with_years_across, write_row
from rlprm.settings import Settings
from rlprm.types import Passage, Problem

FILE_CHARS = 1500
"""What is kept of a context that was read from a file, unless the user says otherwise."""

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+(?=[\"“(]?[A-Z])")
_ABBREVIATION = re.compile(r"(?:\b[A-Za-z]|\b(?:Inc|Corp|Co|Ltd|No|Mr|Mrs|Ms|Dr|St|vs|approx))\.$")
_AMOUNT = re.compile(r"[$€£]\s*\d|\d\s*%|\d\.\d|\d,\d{3}|\d (?:thousand|million|billion)|\b(?!19\d\d|20\d\d)\d{3,}")

# A question often needs figures that it does not name, such as a total. These shares of the best match's score favour
# them, and were chosen on the dev files of FinQA and TAT-QA with benchmarks/report_cutting.py.
_ROW_BONUS = 0.5
_AMOUNT_BONUS = 0.25

_LONGEST_SENTENCE = 600  # characters
_LONGEST_TITLE = 80
_RUNNERS_UP = 4
_ASIDE = re.compile(r"\([^()]*\)")
_THOUSANDS = re.compile(rf"(?<![\d,.]){GROUPED}(?!,?\d)")
_ASKS_FOR_SHARE = re.compile(
    r"percent(?:age)? (?!change|increase|decrease|growth|difference)|portion|share of|\bratio\b|fraction", re.IGNORECASE
)
# These words say what to do with the figures, and not where they are.
_OPERATION_WORDS = frozenset(
    tokenize(
        "change average percentage percent increase decrease growth between difference ratio proportion portion "
        "million billion thousand year fiscal value amount company"
    )
)


class EvidenceSettings(Settings):
    """Which of a context's table rows and sentences stand in a prompt."""

    passages: int = Field(default=6, gt=0)
    """At most this many."""
    min_relevance: float = Field(default=0.0, ge=0, le=1)
    """Leave out those with less than this share of the best one's relevance, unless they are asked for too."""


@dataclass(frozen=True, order=True)
class _Span:
    """A sentence or a table's line, as the context has it."""

    line: int
    sentence: int
    text: str
    table: int | None = None
    """The line on which its table starts."""


@dataclass(frozen=True)
class _Piece:
    """A sentence or a table's row, as a passage."""

    passage: Passage
    span: _Span
    headers: tuple[_Span, ...] = ()
    """The lines without which it cannot be read."""
    row: TableRow | None = None


def split_context(context: str) -> list[Passage]:
    """A passage for each sentence, and one for each table row that carries the row's column headers."""
    return [piece.passage for piece in _pieces(context)]


def split_paragraphs(context: str) -> list[Passage]:
    """A passage for each line of prose, whole, and one for each table row that carries the row's column headers."""
    lines = context.split("\n")
    by_line = {piece.span.line: piece for piece in _pieces(context)}
    return [each.passage if each.row else Passage(f"report:{n + 1}", lines[n].strip()) for n, each in by_line.items()]


def rows_and_sentences(context: str) -> tuple[list[TableRow], list[str]]:
    """The rows are of its tables, and of its lines that `select_evidence` wrote."""
    written = [TableRow.read(line) for line in context.split("\n")]
    pieces = [each for each in _pieces(context) if each.row or not written[each.span.line]]
    rows = [*(each.row for each in pieces), *written]
    labels = [row.label for row in written if row and _AMOUNT.search(row.label)]  # as in "5.25% notes"
    return list(filter(None, rows)), [*(each.passage.text for each in pieces if not each.row), *labels]


def sentences_of(line: str) -> list[str]:
    parts = filter(None, _SENTENCE_BREAK.split(line.strip()))
    return [" ".join(run) for run in split_after(parts, lambda part: not _ABBREVIATION.search(part[-8:]))]


def _pieces(context: str) -> Iterator[_Piece]:
    for is_table, group in groupby(enumerate(context.split("\n")), key=lambda item: is_table_line(item[1])):
        lines = list(group)
        if is_table:
            spans = [_Span(number, 0, line, table=lines[0][0]) for number, line in lines]
            for row in table_rows([span.text for span in spans]):
                span, headers = spans[row.position], tuple(spans[position] for position in row.headers)
                yield _Piece(Passage(f"report:{span.line + 1}", row.text), span, headers, row)
        else:
            for number, line in lines:
                for count, text in enumerate(sentences_of(line), start=1):
                    yield _Piece(Passage(f"report:{number + 1}.{count}", text), _Span(number, count, text))


class _Ranker:
    """What both rankings know of a context, found once for its many questions."""

    def __init__(self, pieces: Iterable[_Piece]) -> None:
        self.pieces = list(pieces)
        self.texts = Index([piece.passage for piece in self.pieces])
        self.is_row = np.array([bool(piece.row) for piece in self.pieces], bool)
        self.has_amount = np.array([bool(_AMOUNT.search(piece.passage.text)) for piece in self.pieces])


_ranker = lru_cache(maxsize=16)(lambda context: _Ranker(_pieces(context)))


def cut_context(question: str, context: str, max_chars: int) -> str:
    """At most `max_chars` characters: the sentences and rows nearest to the question, in order, with their headers."""
    if len(context) <= max_chars:
        return context
    ranker = _ranker(context)
    relevance = ranker.texts.relative_scores(question) + _ROW_BONUS * ranker.is_row + _AMOUNT_BONUS * ranker.has_amount
    ranked = [ranker.pieces[index] for index in np.argsort(-relevance, kind="stable")]
    kept: set[_Span] = set()
    text = ""
    for piece in ranked:
        if len(text) + len(piece.span.text) <= max_chars:
            spans = {*kept, *piece.headers, piece.span}
            if len(longer := _joined(spans)) <= max_chars:
                kept, text = spans, longer
    return text if kept or not ranked else _shortened(ranked[0].passage.text, max_chars)


def _joined(spans: set[_Span]) -> str:
    ordered = sorted(spans)
    parts = [ordered[0].text]
    for before, span in pairwise(ordered):
        # Two tables that the cut has brought together must not read as one.
        line_break = "\n\n" if len({before.table, span.table} - {None}) == 2 else "\n"
        parts += [" " if before.line == span.line else line_break, span.text]
    return "".join(parts)


def _shortened(text: str, max_chars: int) -> str:
    """Ends between words, since part of a number would be a wrong number."""
    if len(text) <= max_chars:
        return text
    return text[: max_chars + 1].rstrip(ascii_letters + digits + punctuation)[:max_chars].rstrip()


def select_evidence(question: str, context: str, settings: EvidenceSettings) -> str:
    """A few passages, one a line, written so that a small policy can copy from them."""
    pieces = _in_order_asked(_evidence_ranker(context).choose(question, settings), question)
    labels = [piece.row.label for piece in pieces if piece.row]
    lines = []
    for piece in pieces:
        if piece.row:
            lines.append(write_row(piece.row, question, has_namesake=labels.count(piece.row.label) > 1))
        else:
            sentence = _shortened(piece.passage.text, _LONGEST_SENTENCE)
            lines.append(_THOUSANDS.sub(lambda number: number[0].replace(",", ""), sentence))
    return "\n".join(dict.fromkeys(lines))


class _EvidenceRanker(_Ranker):
    """With room for only a few passages, a row's label counts for more than the rest of it."""

    def __init__(self, context: str) -> None:
        blocks = groupby(context.split("\n"), is_table_line)
        texts = (with_years_across(list(lines)) if is_table else "\n".join(lines) for is_table, lines in blocks)
        super().__init__(_with_titles(list(_pieces("\n".join(texts)))))
        labels = [piece.row.label if piece.row else "" for piece in self.pieces]
        self._labels = Index([Passage("", label) for label in labels])
        self._phrases = [_phrase(_ASIDE.sub("", label)) for label in labels]
        self._is_total = self.is_row & np.array([not own.strip() or " total " in own for own in self._phrases], bool)

    def choose(self, question: str, settings: EvidenceSettings) -> list[_Piece]:
        """A weak match still counts if it is a row that the question names and no better one does, or a total."""
        relevance = self._relevance(question)
        unmet, needs_total = set(_subject(question)), bool(_ASKS_FOR_SHARE.search(question))
        chosen: list[_Piece] = []
        for index in np.argsort(-relevance, kind="stable")[: settings.passages + _RUNNERS_UP]:
            piece, label = self.pieces[index], set(self._phrases[index].split())
            is_asked_for = 2 * len(label & unmet) >= max(len(label), 1) or (needs_total and self._is_total[index])
            if is_asked_for or relevance[index] >= settings.min_relevance * relevance.max():
                chosen.append(piece)
                unmet -= _words(piece)
                needs_total &= not self._is_total[index]
        return chosen[: settings.passages]

    def _relevance(self, question: str) -> np.ndarray:
        """The weights are rounded from a logistic regression on FinQA's and TAT-QA's training and dev questions."""
        subject, asked = " ".join(_subject(question)), _phrase(question)
        match, label_match = (index.relative_scores(subject) for index in (self.texts, self._labels))
        is_named = np.array([phrase in asked for phrase in self._phrases])
        is_whole = self._is_total * bool(_ASKS_FOR_SHARE.search(question))  # a share needs a total that it may not name
        as_row = 1.5 + match + label_match + is_named + 0.3 * is_whole
        return np.where(self.is_row, as_row, 2.1 * match + 1.2 * self.has_amount)


_evidence_ranker = lru_cache(maxsize=16)(_EvidenceRanker)


def _with_titles(pieces: list[_Piece]) -> Iterator[_Piece]:
    """A row whose label is in several tables, as for two companies, takes the short lines above its own as a title."""
    tables = Counter(label for label, _ in {(piece.row.label, piece.span.table) for piece in pieces if piece.row})
    titles: list[str] = []
    for previous, piece in zip([None, *pieces], pieces, strict=False):
        text = piece.passage.text
        if previous and previous.row and previous.span.table != piece.span.table:
            titles = []
        if not piece.row and len(text) <= _LONGEST_TITLE and not text.endswith("."):
            titles = [*titles[-1:], text.strip("#*: ")]
        elif piece.row and titles and tables[piece.row.label] > 1:
            row = replace(piece.row, title=", ".join(titles))
            piece = replace(piece, row=row, passage=replace(piece.passage, text=f"{row.title}, {text}"))
        yield piece


def _in_order_asked(pieces: list[_Piece], question: str) -> list[_Piece]:
    """By the first word of the question that only one row has; other passages follow, best first."""
    subject = _subject(question)
    counts = Counter(word for piece in pieces if piece.row for word in _words(piece))

    def place(piece: _Piece) -> int:
        own = {word for word in _words(piece) if piece.row and counts[word] == 1 and word != "total"}
        return next((number for number, word in enumerate(subject) if word in own), len(subject))

    return sorted(pieces, key=place)


def _subject(question: str) -> list[str]:
    return [word for word in tokenize(question) if word not in _OPERATION_WORDS]


def _words(piece: _Piece) -> set[str]:
    return set(tokenize(piece.row.subject if piece.row else piece.passage.text))


def _phrase(text: str) -> str:
    return f" {' '.join(tokenize(text))} "


def with_excerpts(
    problems: Sequence[Problem], evidence: EvidenceSettings | None, max_chars: int | None
) -> list[Problem]:
    """The questions on one context are taken together, so that it is indexed once."""
    order = sorted(range(len(problems)), key=lambda index: hash(problems[index].query.context))
    cut = {index: with_excerpt(problems[index], evidence, max_chars) for index in order}
    return [cut[index] for index in range(len(problems))]


def with_excerpt(problem: Problem, evidence: EvidenceSettings | None, max_chars: int | None) -> Problem:
    """Gold steps that use a figure which the evidence lacks are dropped: they would teach a policy to invent it."""
    question, excerpt = problem.query.question, problem.query.context
    reference = problem.reference
    if evidence and excerpt:
        excerpt = select_evidence(question, excerpt, evidence)
        if not gold_operands(problem) <= figures_in(f"{excerpt} {question}"):
            reference = replace(reference, steps=(), calls=())
    elif problem.file and max_chars is None:
        max_chars = FILE_CHARS
    if max_chars is not None:
        excerpt = cut_context(question, excerpt, max_chars)
    return replace(problem, query=replace(problem.query, context=excerpt), reference=reference)


def gold_operands(problem: Problem) -> set[Decimal]:
    """The context's figures that the gold steps calculate with. Digits and powers of ten count as constants."""
    in_context = figures_in(problem.query.context)
    operands: set[Decimal] = set()
    results: set[Decimal] = set()
    for step in problem.reference.steps:
        operation, _, result = step.rpartition("=")
        operands |= {number for number in figures_in(operation) - results if not CONSTANT.fullmatch(str(number))}
        results |= figures_in(result)
    # Steps write a context's "8%" as 0.08.
    return {number if number in in_context or number >= 1 else number * 100 for number in operands} & in_context


@lru_cache(maxsize=64)  # a context is asked about once for each of its questions
def figures_in(text: str) -> frozenset[Decimal]:
    """Without their signs."""
    return frozenset(Decimal(token) for token in tokenize(text) if token[0].isdecimal())
