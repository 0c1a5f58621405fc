"""Finding the passages that bear on a step."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from pydantic import Field

from rlprm.knowledge.dense import DenseIndex, HybridIndex
from rlprm.knowledge.reports import split_report
from rlprm.knowledge.retrieval import Index, tokenize
from rlprm.settings import Settings
from rlprm.tasks.equations import Line
from rlprm.types import Passage, Query

CALCULATOR = "calculator:step"
_CANDIDATES = 20


class EvidenceSettings(Settings):
    """How many passages are retrieved for each step, and how."""

    knowledge_for_question: int = Field(default=1, ge=0)
    knowledge_for_step: int = Field(default=1, ge=0)
    report: int = Field(default=2, ge=0)
    calculator: bool = False
    """Add a passage that says whether each plain equation in the step holds."""
    retrieval: Literal["bm25", "dense", "hybrid"] = "bm25"
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """For dense and hybrid retrieval from the knowledge base."""


class Retriever:
    def __init__(self, knowledge: Sequence[Passage], settings: EvidenceSettings) -> None:
        self.knowledge = _index(knowledge, settings)
        self._settings = settings
        self._look_up = lru_cache(maxsize=4096)(self._look_up_uncached)

    def evidence(self, query: Query, step: str) -> tuple[Passage, ...]:
        """Knowledge about the step and about the question, then the parts of the report that the step draws on."""
        passages = [
            *self._look_up(_subject(step), self._settings.knowledge_for_step),
            *self._look_up(query.question, self._settings.knowledge_for_question),
            *_report_index(query.context).search(step, self._settings.report),
        ]
        if self._settings.calculator and (checks := " ".join(Line.parse(step).checks())):
            passages.append(Passage(CALCULATOR, f"Calculator: {checks}"))
        return tuple(dict.fromkeys(passages))

    def _look_up_uncached(self, text: str, count: int) -> list[Passage]:
        """An entry whose heading the text names comes first. BM25 alone answers "equity" with "return on equity"."""
        if not count:
            return []
        words = set(tokenize(text))

        def named_words(passage: Passage) -> int:
            heading = heading_of(passage.text)
            return len(heading) if words.issuperset(heading) else 0

        return sorted(self.knowledge.search(text, count + _CANDIDATES), key=named_words, reverse=True)[:count]


def _index(knowledge: Sequence[Passage], settings: EvidenceSettings) -> Index | DenseIndex | HybridIndex:
    if settings.retrieval == "bm25" or not knowledge:
        return Index(knowledge)
    dense = DenseIndex(knowledge, settings.embedder)
    return dense if settings.retrieval == "dense" else HybridIndex(Index(knowledge), dense)


def _subject(step: str) -> str:
    """What an equation claims to compute. Searching by its right side would find support for a wrong formula."""
    return step.partition("=")[0]


@lru_cache(maxsize=4096)
def heading_of(text: str) -> list[str]:
    return tokenize(re.split("[=:]", text, maxsplit=1)[0])


@lru_cache(maxsize=256)
def _report_index(context: str) -> Index:
    return Index(split_report(context))
