"""Increasing maps from a scorer's outputs to probabilities that mean what they say."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.isotonic import IsotonicRegression

from rlprm.errors import UserError
from rlprm.settings import Settings
from rlprm.types import Verdict

Method = Literal["temperature", "platt", "isotonic"]

_EDGE = 1e-6
_SLOPES = (0.02, 50.0)  # kept positive, so that no fit can reverse the order of scores


class Calibration(Settings):
    """By default it changes nothing."""

    temperature: float = 1.0
    bias: float = 0.0
    points: list[tuple[float, float]] = []
    """Scores and their probabilities, between which an isotonic fit interpolates."""

    @classmethod
    def fit(cls, method: Method, scores: Sequence[float], labels: Sequence[bool]) -> "Calibration":
        """`platt` is a temperature with a bias, for when the share of right steps has changed too."""
        if len(set(labels)) < 2:
            raise UserError("Calibration needs both right and wrong steps with scores. Give more labels.")
        if method == "isotonic":
            fitted = IsotonicRegression(y_min=0, y_max=1).fit(scores, labels)
            return cls(points=list(zip(fitted.X_thresholds_.tolist(), fitted.y_thresholds_.tolist(), strict=True)))
        margins = _logits(scores), np.where(labels, 1.0, -1.0)
        slope, bias = minimize(
            lambda fit: np.logaddexp(0, -margins[1] * (fit[0] * margins[0] + fit[1])).mean(),
            x0=(1.0, 0.0),
            bounds=(_SLOPES, (-20, 20) if method == "platt" else (0, 0)),
        ).x
        return cls(temperature=1 / slope, bias=bias)

    def __call__(self, score: float) -> float:
        if self.points:
            scores, probabilities = np.array(self.points).T
            return float(np.interp(score, scores, probabilities))
        if (self.temperature, self.bias) == (1, 0):
            return score
        return float(expit(_logits([score])[0] / self.temperature + self.bias))

    def apply(self, verdict: Verdict) -> Verdict:
        return replace(verdict, scores=tuple(None if score is None else self(score) for score in verdict.scores))


def _logits(scores: Sequence[float]) -> np.ndarray:
    return logit(np.clip(scores, _EDGE, 1 - _EDGE))
