"""How well probabilities predict labels. Items can be weighted, which makes a bootstrap cheap."""

from collections.abc import Sequence

import numpy as np


class Forecasts:
    """Probabilities with their labels. Each figure is None where it is undefined."""

    def __init__(self, pairs: Sequence[tuple[float, bool]], bins: int = 10) -> None:
        self._p, self._y = np.array(pairs, dtype=float).reshape(-1, 2).T
        self._level = np.unique(self._p, return_inverse=True)[1]
        self._bin = np.minimum((self._p * bins).astype(int), bins - 1)
        self._ones = np.ones_like(self._p)

    def auroc(self, weights: np.ndarray | None = None) -> float | None:
        """The chance that a true item scores above a false one; a tie counts as half."""
        weights = self._ones if weights is None else weights
        true, false = (np.bincount(self._level, weights * side) for side in (self._y, 1 - self._y))
        pairs = true.sum() * false.sum()
        return float(true @ (false.cumsum() - false / 2) / pairs) if pairs else None

    def ece(self, weights: np.ndarray | None = None) -> float | None:
        """Over bins of equal width, the last one closed."""
        weights = self._ones if weights is None else weights
        gaps = np.bincount(self._bin, weights * (self._p - self._y))
        return float(np.abs(gaps).sum() / weights.sum()) if weights.sum() else None

    def brier(self, weights: np.ndarray | None = None) -> float | None:
        weights = self._ones if weights is None else weights
        return float(weights @ (self._p - self._y) ** 2 / weights.sum()) if weights.sum() else None

    def reliability(self) -> list[dict[str, float]]:
        """For each bin that is not empty: its size, its mean probability, and the share of it that is true."""
        members = [self._bin == number for number in np.unique(self._bin)]
        return [
            {"steps": int(each.sum()), "score": float(self._p[each].mean()), "right": float(self._y[each].mean())}
            for each in members
        ]
