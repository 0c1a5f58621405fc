"""How much the outputs for one prompt differ. A metric is None where it is undefined."""

from collections.abc import Hashable, Sequence
from itertools import combinations
from statistics import fmean

import numpy as np
from more_itertools import sliding_window

Tokens = Sequence[Hashable]


def distinct(outputs: Sequence[Tokens], n: int) -> float | None:
    grams = _grams(outputs, n)
    return len(set(grams)) / len(grams) if grams and len(outputs) > 1 else None


def expectation_adjusted(outputs: Sequence[Tokens], vocabulary: int, orders: range = range(1, 6)) -> float | None:
    """EAD (arXiv 2202.13587): distinct n-grams, over the number that as many uniform draws would have."""
    found = [grams for n in orders if (grams := _grams(outputs, n))]
    ratios = [len(set(grams)) / (vocabulary * (1 - (1 - 1 / vocabulary) ** len(grams))) for grams in found]
    return fmean(ratios) if ratios and len(outputs) > 1 else None


def semantic(embeddings: np.ndarray) -> float | None:
    """1 less the mean cosine between pairs. Rows have length 1."""
    pairs = np.triu_indices(len(embeddings), 1)
    return 1 - float((embeddings @ embeddings.T)[pairs].mean()) if len(embeddings) > 1 else None


def effective_fixed(meanings: Sequence[Hashable | None]) -> float | None:
    """Distinct valid meanings, for each output (arXiv 2504.12522). None is an output that is not valid."""
    return len(set(meanings) - {None}) / len(meanings) if len(meanings) > 1 else None


def effective_pairs(meanings: Sequence[Hashable | None]) -> float | None:
    """The share of pairs that are both valid, and different."""
    pairs = [None not in pair and pair[0] != pair[1] for pair in combinations(meanings, 2)]
    return fmean(pairs) if pairs else None


def cluster(embeddings: np.ndarray, threshold: float) -> list[int]:
    """Each row joins the first cluster whose first row has at least this cosine with it, or else starts one."""
    clusters: list[int] = []
    for place, row in enumerate(embeddings):
        near = (first for first in dict.fromkeys(clusters) if row @ embeddings[first] >= threshold)
        clusters.append(next(near, place))
    return clusters


def _grams(outputs: Sequence[Tokens], n: int) -> list[tuple[Hashable, ...]]:
    return [gram for tokens in outputs for gram in sliding_window(tokens, n)]
