"""Searching passages by their words (BM25), by their meaning, or by the terms that they define."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

from rlprm.arithmetic import NUMBER
from rlprm.errors import UserError
from rlprm.runs.storage import cached, fingerprint
from rlprm.types import Passage

logging.getLogger("bm25s").setLevel(logging.WARNING)  # it sets itself to DEBUG on import

_CACHED_FROM = 2000  # passages; fewer are indexed faster than they are loaded
_EMBEDDINGS = "embeddings.npy"
_FUSION_OFFSET = 60  # the usual constant of reciprocal rank fusion
_FUSED_DEPTH = 50
_LONGEST_TERM = 6  # words
_TOKEN = re.compile(rf"{NUMBER}|[^\W\d_]+")
_STOPWORDS = frozenset(STOPWORDS_EN) | {"s", "what", "which", "how", "were", "did", "does", "from", "much", "many"}
_SUFFIX = re.compile(r"\.[a-z]{2,8}$")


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
    """BM25, which is cheap enough to build for each problem's context. A large index is built once, and cached."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self.passages, self._scope = tuple(passages), _scopes(passages)
        if len(passages) < _CACHED_FROM:
            self._bm25 = self._build()
        else:
            inputs = [bm25s.__version__, version("rlprm"), [passage.text for passage in passages]]
            folder = cached("bm25", inputs, lambda folder: self._build().save(folder, show_progress=False), quiet=True)
            self._bm25 = bm25s.BM25.load(folder, show_progress=False)

    def _build(self) -> bm25s.BM25:
        bm25 = bm25s.BM25()
        documents = [tokenize(passage.text) for passage in self.passages]
        # It cannot index nothing, and no query has the empty token.
        bm25.index(documents if any(documents) else [[""]], create_empty_token=False, show_progress=False)
        return bm25

    def scores(self, query: str) -> np.ndarray:
        """One score a passage: zero when it shares no token with the query."""
        ids = self._bm25.get_tokens_ids([*dict.fromkeys(tokenize(query))])
        return self._bm25.get_scores(ids) if ids else np.zeros(len(self.passages))

    def relative_scores(self, query: str) -> np.ndarray:
        """As shares of the best."""
        scores = self.scores(query)
        return scores.astype(float) / (scores.max(initial=0) or 1)

    def search(self, query: str, k: int, document: str = "") -> list[Passage]:
        """At most `k` matching passages, best first, and none of another document. Ties keep the passages' order."""
        scores = self.scores(query) * (self._scope(document) if document else 1)
        matches = np.flatnonzero(scores > 0)
        ranked = matches[np.argsort(-scores[matches], kind="stable")]
        return [self.passages[position] for position in ranked[: max(k, 0)]]


def load_embedder(name: str) -> Any:
    from rlprm.models.loading import explaining_load_errors, unsharded

    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise UserError("Embedding text needs sentence-transformers. Install rlprm[dense].") from None
    with explaining_load_errors(name), unsharded():
        return SentenceTransformer(name)


class DenseIndex:
    """Search by meaning. The passages' embeddings are computed once, and cached."""

    def __init__(self, passages: Sequence[Passage], embedder: str) -> None:
        self.passages, self._scope = tuple(passages), _scopes(passages)
        self._model, texts = load_embedder(embedder), [passage.text for passage in passages]

        def embed(folder: Path) -> None:
            np.save(folder / _EMBEDDINGS, self._model.encode_document(texts, normalize_embeddings=True))

        folder = cached("embeddings", [fingerprint(embedder), texts], embed, quiet=True)
        self._embeddings = np.load(folder / _EMBEDDINGS)

    def search(self, query: str, k: int, document: str = "") -> list[Passage]:
        direction = self._model.encode_query(query, normalize_embeddings=True, show_progress_bar=False)
        ranked = np.argsort(-(self._embeddings @ direction), kind="stable")
        return [self.passages[place] for place in ranked[self._scope(document)[ranked]][:k]]


class HybridIndex:
    """Fuses by rank, since the two kinds of score have no common scale."""

    def __init__(self, sparse: Index, dense: DenseIndex) -> None:
        self.passages, self._indexes = sparse.passages, (sparse, dense)

    def search(self, query: str, k: int, document: str = "") -> list[Passage]:
        fused: Counter[Passage] = Counter()
        for index in self._indexes:
            found = index.search(query, max(k, _FUSED_DEPTH), document)
            fused.update({passage: 1 / (_FUSION_OFFSET + rank) for rank, passage in enumerate(found, start=1)})
        return [passage for passage, _ in fused.most_common(k)]


def _scopes(passages: Sequence[Passage]) -> Callable[[str], np.ndarray]:
    """For a document's name, which passages are its own or belong to no document. All are, if none has that name."""
    names = [passage.document for passage in passages]

    @lru_cache(maxsize=256)
    def scope(document: str) -> np.ndarray:
        likeness = {name: _likeness(document, name) for name in set(names) if name}
        best = max(likeness.values(), default=0)
        return np.array([not name or likeness[name] == best for name in names], dtype=bool)

    return scope


def words_of(document: str) -> list[str]:
    """The words in a document's path, without its suffix."""
    return re.findall(r"[^\W_]+", _SUFFIX.sub("", document.casefold()))


def _likeness(given: str, name: str) -> int:
    """How much of their ends two paths share, if one ends the other. Failing that, 1 if one has the other's words."""
    paths = [_SUFFIX.sub("", path.casefold()).replace("\\", "/").split("/") for path in (given, name)]
    shorter, longer = sorted(([part for part in path if part != "."] for path in paths), key=len)
    if longer[-len(shorter) :] == shorter:
        return 2 * len(shorter) + (len(shorter) == len(longer))
    phrases = sorted((f" {' '.join(words_of(path))} " for path in (given, name)), key=len)
    return phrases[0] in phrases[1]


class Glossary:
    """A term is a passage's heading, if that is short: the words before its first "=" or ":"."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._entries = {words: each for each in reversed(passages) if (words := tuple(tokenize(term_of(each.text))))}

    def named_in(self, text: str) -> Iterator[Passage]:
        """The entries of the terms in a text. "Return on equity" names that term, and not "equity"."""
        # An operator stands between two terms, so "price / book value" does not name "price to book".
        words = [word for phrase in re.split(r"[=/*+,;]| [-.] ", text) for word in (*tokenize(phrase), "")]
        start = 0
        while start < len(words):
            runs = (tuple(words[start : start + size]) for size in range(_LONGEST_TERM, 0, -1))
            term = next(filter(self._entries.__contains__, runs), ())
            yield from [self._entries[term]] if term else ()
            start += len(term) or 1

    def reached_from(self, text: str, most: int) -> list[str]:
        """The terms in a text, then those in the first sentences of their entries, and so on."""
        found = list(dict.fromkeys(self.named_in(text)))
        for entry in found:
            if len(found) < most:
                named = dict.fromkeys(self.named_in(entry.text.partition(". ")[0]))
                found += [each for each in named if each not in found]
        return [term_of(entry.text) for entry in found[:most]]


@lru_cache(maxsize=4096)
def term_of(text: str) -> str:
    """Empty if the text has no short heading."""
    heading, *rest = re.split("[=:]", text, maxsplit=1)
    return heading.strip() if rest and len(heading.split()) <= _LONGEST_TERM else ""
