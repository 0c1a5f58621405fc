"""Search over a knowledge base, or over the problem's own passages."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.knowledge.contexts import split_paragraphs
from rlprm.knowledge.retrieval import Index
from rlprm.tools.base import Tool
from rlprm.types import Problem, Query


class Search(Tool):
    """BM25 over a knowledge base or, without one, over the lines and table rows of each problem's context."""

    def __init__(self, knowledge: str | Path | None = None, results: int = 2) -> None:
        super().__init__(search)
        self._knowledge = None if knowledge is None else Index(load_knowledge(knowledge))
        self._results = results

    def check(self, problems: Sequence[Problem]) -> None:
        if self._knowledge is None and not any(problem.query.context for problem in problems):
            raise UserError("The search tool has nothing to search. Give it `knowledge`, or the data a `context`.")

    def call(self, query: Query, arguments: Mapping[str, Any]) -> str:
        index = self._knowledge or _own_passages(query.context)
        if not (found := index.search(str(arguments["query"]), self._results, query.document)):
            raise LookupError("nothing found")
        return "\n".join(passage.text for passage in found)


def search(query: str) -> None:
    """Finds passages in the documents.

    Args:
        query: Words to look for.
    """


@lru_cache(maxsize=256)
def _own_passages(context: str) -> Index:
    return Index(split_paragraphs(context))
