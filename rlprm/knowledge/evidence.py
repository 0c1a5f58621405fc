"""The few rows and sentences of a report that a question needs, written so that a small policy can copy from them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import groupby

import numpy as np
from pydantic import Field

from rlprm.knowledge.reports import IndexedReport, Piece, pieces_of, relative, shorten
from rlprm.knowledge.retrieval import Index, tokenize
from rlprm.knowledge.rows import write_row
from rlprm.knowledge.tables import is_table_line, with_years_across
from rlprm.settings import Settings
from rlprm.types import Passage

_LONGEST_SENTENCE = 600  # characters
_LONGEST_TITLE = 80
_RUNNERS_UP = 4
_ASIDE = re.compile(r"\([^()]*\)")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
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
    """Which of a report's table rows and sentences stand in a prompt."""

    passages: int = Field(default=6, gt=0)
    """At most this many."""
    min_relevance: float = Field(default=0.0, ge=0, le=1)
    """Leave out those with less than this share of the best one's relevance, unless they are asked for too."""


def select_evidence(question: str, context: str, settings: EvidenceSettings) -> str:
    """One line for each passage, in the order in which the question names them. It sees no gold."""
    pieces = _in_order_asked(_ranker(context).choose(question, settings), question)
    labels = [piece.row.label for piece in pieces if piece.row]
    lines = (
        write_row(piece.row, question, has_namesake=labels.count(piece.row.label) > 1)
        if piece.row
        else _THOUSANDS.sub(lambda number: number[0].replace(",", ""), shorten(piece.passage.text, _LONGEST_SENTENCE))
        for piece in pieces
    )
    return "\n".join(dict.fromkeys(lines))


class _Ranker(IndexedReport):
    """With room for only a few passages, a row's label counts for more than the rest of it."""

    def __init__(self, context: str) -> None:
        blocks = groupby(context.split("\n"), is_table_line)
        texts = (with_years_across(list(lines)) if is_table else "\n".join(lines) for is_table, lines in blocks)
        super().__init__(_with_titles(list(pieces_of("\n".join(texts)))))
        labels = [piece.row.label if piece.row else "" for piece in self.pieces]
        self._labels = Index([Passage("", label) for label in labels])
        self._phrases = [_phrase(_ASIDE.sub("", label)) for label in labels]
        self._is_total = self.is_row & np.array([not own.strip() or " total " in own for own in self._phrases], bool)

    def choose(self, question: str, settings: EvidenceSettings) -> list[Piece]:
        """A weak match still counts if it is a row that the question names and no better one does, or a total."""
        relevance = self._relevance(question)
        unmet, needs_total = set(_subject(question)), bool(_ASKS_FOR_SHARE.search(question))
        chosen: list[Piece] = []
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
        match, label_match = (relative(index.scores(subject)) for index in (self.texts, self._labels))
        is_named = np.array([phrase in asked for phrase in self._phrases])
        is_whole = self._is_total * bool(_ASKS_FOR_SHARE.search(question))  # a share needs a total that it may not name
        as_row = 1.5 + match + label_match + is_named + 0.3 * is_whole
        return np.where(self.is_row, as_row, 2.1 * match + 1.2 * self.has_amount)


_ranker = lru_cache(maxsize=16)(_Ranker)  # many questions ask about one report


def _with_titles(pieces: list[Piece]) -> Iterator[Piece]:
    """A row whose label is in several tables, as for two companies, takes the short lines above its own as a title."""
    tables = Counter(label for label, _ in {(piece.row.label, piece.table) for piece in pieces if piece.row})
    titles: list[str] = []
    for previous, piece in zip([None, *pieces], pieces, strict=False):
        text = piece.passage.text
        if previous and previous.row and previous.table != piece.table:
            titles = []
        if not piece.row and len(text) <= _LONGEST_TITLE and not text.endswith("."):
            titles = [*titles[-1:], text.strip("#*: ")]
        elif piece.row and titles and tables[piece.row.label] > 1:
            row = replace(piece.row, title=", ".join(titles))
            piece = replace(piece, row=row, passage=replace(piece.passage, text=f"{row.title}, {text}"))
        yield piece


def _in_order_asked(pieces: list[Piece], question: str) -> list[Piece]:
    """By the first word of the question that only one row has; other passages follow, best first."""
    subject = _subject(question)
    counts = Counter(word for piece in pieces if piece.row for word in _words(piece))

    def place(piece: Piece) -> int:
        own = {word for word in _words(piece) if piece.row and counts[word] == 1 and word != "total"}
        return next((number for number, word in enumerate(subject) if word in own), len(subject))

    return sorted(pieces, key=place)


def _subject(question: str) -> list[str]:
    return [word for word in tokenize(question) if word not in _OPERATION_WORDS]


def _words(piece: Piece) -> set[str]:
    return set(tokenize(piece.row.subject if piece.row else piece.passage.text))


def _phrase(text: str) -> str:
    return f" {' '.join(tokenize(text))} "
