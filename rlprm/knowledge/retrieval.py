"""BM25 search over passages, with tokens that suit figures."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN

from rlprm.errors import UserError
from rlprm.runs.cache import cached, fingerprint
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
    def _scope(self) -> "Scope":
        return Scope(self.passages)

    def search(self, query: str, k: int, document: str = "") -> list[Passage]:
        """At most `k` matching passages, best first, and none of another document. Ties keep the passages' order."""
        scores = self.scores(query) * (self._scope.allows(document) if document else 1)
        matches = np.flatnonzero(scores > 0)
        ranked = matches[np.argsort(-scores[matches], kind="stable")]
        return [self.passages[position] for position in ranked[: max(k, 0)]]


_SUFFIX = re.compile(r"\.[a-z]{2,8}$")


class Scope:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._documents = np.array([passage.document for passage in passages], dtype=object)
        self._names = set(self._documents) - {""}
        self.allows = lru_cache(maxsize=256)(self._allows)

    def _allows(self, document: str) -> np.ndarray:
        """For each passage, whether it is that document's or belongs to none. All are, if there is no such document."""
        likeness = {name: _likeness(document, name) for name in self._names}
        if not (best := max(likeness.values(), default=0)):
            return np.ones(len(self._documents), dtype=bool)
        return np.array([not name or likeness[name] == best for name in self._documents])


def words_of(document: str) -> list[str]:
    """Those of its folders and its stem."""
    return re.findall(r"[^\W_]+", _SUFFIX.sub("", document.casefold()))


def _likeness(given: str, name: str) -> int:
    """How much of their ends two paths share, if one ends the other. Failing that, 1 if one has the other's words."""
    paths = [_SUFFIX.sub("", path.casefold()).replace("\\", "/").split("/") for path in (given, name)]
    shorter, longer = sorted(([part for part in path if part != "."] for path in paths), key=len)
    if longer[-len(shorter) :] == shorter:
        return 2 * len(shorter) + (len(shorter) == len(longer))
    phrases = sorted((f" {' '.join(words_of(path))} " for path in (given, name)), key=len)
    return phrases[0] in phrases[1]


_FILE = "embeddings.npy"
_FUSION_OFFSET = 60  # the usual constant of reciprocal rank fusion
_FUSED_DEPTH = 50


def load_embedder(name: str) -> Any:
    from rlprm.models.loading import explaining_load_errors, unsharded

    try:
        from sentence_transformers import SentenceTransformer
    except ImportError:
        raise UserError("Embedding text needs sentence-transformers. Install rlprm[dense].") from None
    with explaining_load_errors(name), unsharded():
        return SentenceTransformer(name)


class DenseIndex:
    """The passages' embeddings are computed once, and cached."""

    def __init__(self, passages: Sequence[Passage], embedder: str) -> None:
        self.passages, self._model = tuple(passages), load_embedder(embedder)
        self._scope = Scope(self.passages)
        texts = [passage.text for passage in self.passages]

        def embed(folder: Path) -> None:
            np.save(folder / _FILE, self._model.encode_document(texts, normalize_embeddings=True))

        self._embeddings = np.load(cached("embeddings", [fingerprint(embedder), texts], embed, quiet=True) / _FILE)

    def search(self, query: str, k: int, document: str = "") -> list[Passage]:
        direction = self._model.encode_query(query, normalize_embeddings=True, show_progress_bar=False)
        ranked = np.argsort(-(self._embeddings @ direction), kind="stable")
        return [self.passages[place] for place in ranked[self._scope.allows(document)[ranked]][:k]]


class HybridIndex:
    """Fuses by rank, since the two kinds of score have no common scale."""

    def __init__(self, sparse: Index, dense: DenseIndex) -> None:
        self.passages = sparse.passages
        self._indexes = sparse, dense

    def search(self, query: str, k: int, document: str = "") -> list[Passage]:
        fused: Counter[Passage] = Counter()
        for index in self._indexes:
            found = index.search(query, max(k, _FUSED_DEPTH), document)
            fused.update({passage: 1 / (_FUSION_OFFSET + rank) for rank, passage in enumerate(found, start=1)})
        return [passage for passage, _ in fused.most_common(k)]


_LONGEST_TERM = 6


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
                found += [
                    each for each in dict.fromkeys(self.named_in(entry.text.partition(". ")[0])) if each not in found
                ]
        return [term_of(entry.text) for entry in found[:most]]


@lru_cache(maxsize=4096)
def term_of(text: str) -> str:
    """Empty if the text has no short heading."""
    heading, *rest = re.split("[=:]", text, maxsplit=1)
    return heading.strip() if rest and len(heading.split()) <= _LONGEST_TERM else ""
