"""Search by meaning, with sentence-transformers, alone or together with BM25."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlprm.errors import UserError
from rlprm.knowledge.retrieval import Index
from rlprm.knowledge.scope import Scope
from rlprm.runs.cache import cached, fingerprint
from rlprm.types import Passage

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
