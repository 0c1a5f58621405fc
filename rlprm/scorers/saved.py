"""What a PRM's folder holds beside its weights: its settings, calibration, knowledge base and model card."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit
from sklearn.isotonic import IsotonicRegression

from rlprm.errors import UserError
from rlprm.files.text import read_text
from rlprm.knowledge.base import load_knowledge
from rlprm.runs.folder import write_card
from rlprm.runs.storage import write_text
from rlprm.settings import Section, Settings, validate
from rlprm.types import LabelledTrace, Passage, Verdict

FORMAT = 2
"""Format 1 is an encoder, with no `kind` and no `calibration`, that reads no options."""
SETTINGS_FILE, KNOWLEDGE_FILE = "prm.json", "knowledge.jsonl"

CalibrationMethod = Literal["temperature", "platt", "isotonic"]

_EDGE = 1e-6
_SLOPES = (0.02, 50.0)  # kept positive, so that no fit can reverse the order of scores
_USAGE = """import rlprm

trace = rlprm.Trace(rlprm.Query("The question"), ("The first step", "The second step"))
(verdict,) = rlprm.load_scorer(FOLDER).score([trace])"""
_LIMITS = (
    "A score is the chance that a step would be labelled right in the way that the training data was. Before trusting "
    "it, measure it on your policy's own rollouts with `rlprm prm eval` or `rlprm audit`. The folder holds the text of "
    "any knowledge base, so sharing it shares those documents."
)


class Calibration(Settings):
    """An increasing map from a scorer's outputs to calibrated probabilities. By default it changes nothing."""

    temperature: float = 1.0
    bias: float = 0.0
    points: list[tuple[float, float]] = []
    """Scores and their probabilities, between which an isotonic fit interpolates."""

    @classmethod
    def fit(cls, method: CalibrationMethod, scores: Sequence[float], labels: Sequence[bool]) -> "Calibration":
        """`platt` is a temperature with a bias, for when the share of right steps has changed too."""
        if len(set(labels)) < 2:
            raise UserError("Calibration needs both right and wrong steps with scores. Give more labels.")
        if method == "isotonic":
            fitted = IsotonicRegression(y_min=0, y_max=1).fit(scores, labels)
            return cls(points=list(zip(fitted.X_thresholds_.tolist(), fitted.y_thresholds_.tolist(), strict=True)))
        logits, signs = _logits(scores), np.where(labels, 1.0, -1.0)
        slope, bias = minimize(
            lambda fit: np.logaddexp(0, -signs * (fit[0] * logits + fit[1])).mean(),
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


@dataclass(frozen=True)
class SavedPrm:
    folder: Path
    kind: str
    settings: dict[str, Any]
    calibration: Calibration = field(default_factory=Calibration)

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        file = Path(folder, SETTINGS_FILE)
        if not file.is_file():
            raise UserError(
                f"{folder} is not a PRM: it has no {SETTINGS_FILE}. A run's summary.json names its PRM's folder."
            )
        try:
            fields = json.loads(read_text(file))
            version, kind = fields.pop("format", None), fields.pop("kind", "encoder")
            calibration = Calibration(**fields.pop("calibration", {}))
        except (ValueError, TypeError, AttributeError):
            raise UserError(f"{file} is damaged. Restore it, or train the PRM again.") from None
        if version not in range(1, FORMAT + 1):
            raise UserError(f"{folder} is a PRM of format {version}, and this release reads {FORMAT}. Upgrade rlprm.")
        return cls(Path(folder), kind, fields | ({"read_options": False} if version == 1 else {}), calibration)

    def settings_as(self, section: type[Section]) -> Section:
        return validate(section, self.settings, self.folder / SETTINGS_FILE)

    def knowledge(self, other: str | Path | None = None) -> list[Passage]:
        """The knowledge base saved with it, unless another is given."""
        own = self.folder / KNOWLEDGE_FILE
        return load_knowledge(other or own) if other or own.exists() else []

    def write(self, knowledge: Sequence[Passage] = ()) -> None:
        if knowledge:
            write_text(self.folder / KNOWLEDGE_FILE, "".join(json.dumps(asdict(each)) + "\n" for each in knowledge))
        fields = {"format": FORMAT, "kind": self.kind, **self.settings, "calibration": self.calibration.model_dump()}
        write_text(self.folder / SETTINGS_FILE, json.dumps(fields, indent=2) + "\n")


def write_prm_card(folder: Path, base: str, traces: Sequence[LabelledTrace]) -> None:
    saved = SavedPrm.read(folder)
    labels, passages = Counter(label for each in traces for label in each.labels), len(saved.knowledge())
    labellings = (each.about.get("labelling") for each in traces)
    facts = {
        "Kind": saved.kind,
        "Training data": f"{len(traces):,} traces; {labels[True]:,} steps labelled right and {labels[False]:,} wrong",
        "Labelled by": ", ".join(sorted({str(own.get("method")) for own in labellings if isinstance(own, dict)})),
        "Knowledge base": f"{passages:,} passages" if passages else "none",
    }
    write_card(folder, "A process reward model", base, facts, _USAGE, _LIMITS)
