"""The few rows and sentences of a report that a question needs, written so that a small policy can copy from them."""

import re
from functools import lru_cache

import numpy as np
from pydantic import Field

from rlprm.knowledge.reports import IndexedReport, relative, shorten
from rlprm.knowledge.retrieval import Index, tokenize
from rlprm.knowledge.rows import write_row
from rlprm.settings import Settings
from rlprm.types import Passage

_LONGEST_SENTENCE = 600  # characters
_ASIDE = re.compile(r"\([^()]*\)")
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
_ASKS_FOR_SHARE = re.compile(r"percent(?:age)? of|portion|share of|total|ratio|fraction", re.IGNORECASE)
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
    """At most this many, the most relevant first."""
    min_relevance: float = Field(default=0.0, ge=0, le=1)
    """Leave out those with less than this share of the first one's relevance."""


def select_evidence(question: str, context: str, settings: EvidenceSettings) -> str:
    """One line for each passage. It sees no gold."""
    report = _ranker(context)
    relevance = report.relevance(question)
    count = min(settings.passages, np.sum(relevance >= settings.min_relevance * relevance.max(initial=0)))
    best = report.best_first(relevance)[:count]
    labels = [piece.row.label for piece in best if piece.row]
    lines = (
        write_row(piece.row, question, has_namesake=labels.count(piece.row.label) > 1)
        if piece.row
        else _THOUSANDS.sub(lambda number: number[0].replace(",", ""), shorten(piece.passage.text, _LONGEST_SENTENCE))
        for piece in best
    )
    return "\n".join(dict.fromkeys(lines))


class _Ranker(IndexedReport):
    """With room for only a few passages, a row's label counts for more than the rest of it."""

    def __init__(self, context: str) -> None:
        super().__init__(context)
        labels = [piece.row.label if piece.row else "" for piece in self.pieces]
        self._labels = Index([Passage("", label) for label in labels])
        self._phrases = [_phrase(_ASIDE.sub("", label)) for label in labels]
        self._is_total = np.array([not phrase.strip() or " total " in phrase for phrase in self._phrases])

    def relevance(self, question: str) -> np.ndarray:
        """The weights are rounded from a logistic regression on FinQA's and TAT-QA's training and dev questions."""
        subject = " ".join(word for word in tokenize(question) if word not in _OPERATION_WORDS)
        match, label_match = (relative(index.scores(subject)) for index in (self.texts, self._labels))
        asked = _phrase(question)
        is_named = np.array([phrase in asked for phrase in self._phrases])
        is_whole = self._is_total * bool(_ASKS_FOR_SHARE.search(question))  # a share needs a total that it may not name
        as_row = 1.5 + match + label_match + is_named + 0.3 * is_whole
        return np.where(self.is_row, as_row, 2.1 * match + 1.2 * self.has_amount)


_ranker = lru_cache(maxsize=16)(_Ranker)  # many questions ask about one report


def _phrase(text: str) -> str:
    return f" {' '.join(tokenize(text))} "
