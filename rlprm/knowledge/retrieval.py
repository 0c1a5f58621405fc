"""BM25 search over passages, with tokens that suit figures."""

import logging
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

from rlprm.knowledge.scope import Scope
from rlprm.runs.cache import cached
from rlprm.types import Passage

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG on import

_CACHED_FROM = 2000  # passages; fewer are indexed faster than they are loaded
_TOKEN = re.compile(r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+|[^\W\d_]+")
_STOPWORDS = frozenset(STOPWORDS_EN) | {"s", "what", "which", "how", "were", "did", "does", "from", "much", "many"}


def tokenize(text: str) -> list[str]:
    """Lower-case words in the singular, and numbers in one spelling: "$1,250.50" and "1250.5" are the same token."""
    return [_normalise(token) for token in _TOKEN.findall(text.casefold()) if token not in _STOPWORDS]


@lru_cache(maxsize=1 << 16)
def _normalise(token: str) -> str:
    if token[-1].isdigit():
        whole, _, fraction = token.replace(",", "").partition(".")
        return f"{whole or 0}.{fraction}".rstrip("0").rstrip(".")
    if len(token) > 4 and token.endswith("ies"):
        return token[:-3] + "y"
    if token.endswith(("sses", "xes", "ches", "shes")):
        return token[:-2]
    if len(token) > 3 and token.endswith("s") and not token.endswith(("ss", "us", "is")):
        return token[:-1]
    return token


class Index:
    """Cheap enough to build for each problem's report. A large one is built once, and cached."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages = tuple(passages)
        if len(self.passages) < _CACHED_FROM:
            self._build()
        else:
            inputs = [bm25s.__version__, version("rlprm"), [passage.text for passage in self.passages]]
            self._bm25 = bm25s.BM25.load(cached("bm25", inputs, self._save, quiet=True), show_progress=False)
            self._vocabulary: dict[str, int] = self._bm25.vocab_dict

    def _build(self) -> None:
        documents = [tokenize(passage.text) for passage in self.passages]
        self._vocabulary = {}
        ids = [[self._vocabulary.setdefault(token, len(self._vocabulary)) for token in tokens] for tokens in documents]
        self._bm25 = bm25s.BM25()
        if self._vocabulary:
            self._bm25.index((ids, self._vocabulary), create_empty_token=False, show_progress=False)

    def _save(self, folder: Path) -> None:
        self._build()
        self._bm25.save(folder, show_progress=False)

    def scores(self, query: str) -> np.ndarray:
        """One score a passage: zero when it shares no token with the query."""
        ids = [self._vocabulary[token] for token in dict.fromkeys(tokenize(query)) if token in self._vocabulary]
        return self._bm25.get_scores(ids) if ids else np.zeros(len(self.passages))

    @cached_property
    def _scope(self) -> Scope:
        return Scope(self.passages)

    def search(self, query: str, k: int, document: str = "") -> list[Passage]:
        """At most `k` matching passages, best first, and none of another document. Ties keep the passages' order."""
        scores = self.scores(query) * (self._scope.allows(document) if document else 1)
        matches = np.flatnonzero(scores > 0)
        ranked = matches[np.argsort(-scores[matches], kind="stable")]
        return [self.passages[position] for position in ranked[: max(k, 0)]]
