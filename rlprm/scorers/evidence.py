"""Finding the passages that bear on a step."""

import re
from collections.abc import Sequence
from functools import lru_cache

from pydantic import Field

from rlprm.knowledge.reports import split_report
from rlprm.knowledge.retrieval import Index, tokenize
from rlprm.settings import Settings
from rlprm.types import Passage, Query

_CANDIDATES = 20


class EvidenceSettings(Settings):
    """How many passages are retrieved for each step."""

    knowledge_for_question: int = Field(default=1, ge=0)
    knowledge_for_step: int = Field(default=1, ge=0)
    report: int = Field(default=2, ge=0)


class Retriever:
    def __init__(self, knowledge: Sequence[Passage], settings: EvidenceSettings) -> None:
        self.knowledge = Index(knowledge)
        self._settings = settings

    def evidence(self, query: Query, step: str) -> tuple[Passage, ...]:
        """Knowledge about the step and about the question, then the parts of the report that the step draws on."""
        passages = [
            *self._look_up(_subject(step), self._settings.knowledge_for_step),
            *self._look_up(query.question, self._settings.knowledge_for_question),
            *_report_index(query.context).search(step, self._settings.report),
        ]
        return tuple(dict.fromkeys(passages))

    def _look_up(self, text: str, count: int) -> list[Passage]:
        """An entry whose heading the text names comes first. BM25 alone answers "equity" with "return on equity"."""
        words = set(tokenize(text))

        def named_words(passage: Passage) -> int:
            heading = _heading(passage.text)
            return len(heading) if words.issuperset(heading) else 0

        return sorted(self.knowledge.search(text, count + _CANDIDATES), key=named_words, reverse=True)[:count]


def _subject(step: str) -> str:
    """What an equation claims to compute. Searching by its right side would find support for a wrong formula."""
    return step.partition("=")[0]


@lru_cache(maxsize=4096)
def _heading(text: str) -> list[str]:
    return tokenize(re.split("[=:]", text, maxsplit=1)[0])


@lru_cache(maxsize=256)
def _report_index(context: str) -> Index:
    return Index(split_report(context))
