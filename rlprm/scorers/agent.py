"""The process reward agent (PRA): at each step it decides whether to search its knowledge base, then scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from rlprm.models.loading import Placement
from rlprm.scorers.base import LastStepScorer, join_steps, prefixes
from rlprm.scorers.classifier import CausalPRM, Classifier, GroundedPRM, ReadingSettings
from rlprm.scorers.evidence import Retriever
from rlprm.scorers.saved import Calibration, SavedPrm
from rlprm.types import Trace, Verdict


class _SavedAgent(ReadingSettings):
    backbone: Literal["encoder", "causal"]
    threshold: float = Field(ge=0, le=1)


@dataclass
class Agent:
    """Its PRM's second head is the search head: the probability that the knowledge base would change a score."""

    prm: Classifier
    threshold: float = 0.0
    """It searches if the search head says this much. At 0 it always does, and skips the pass that decides."""

    kind = "agent"

    @classmethod
    def from_saved(cls, saved: SavedPrm, knowledge: str | None, placement: Placement) -> Self:
        own = saved.settings_as(_SavedAgent)
        reading = replace(saved, settings=own.model_dump(exclude={"backbone", "threshold"}))
        backbone = CausalPRM if own.backbone == CausalPRM.kind else GroundedPRM
        return cls(backbone.from_saved(reading, knowledge, placement), own.threshold)

    def save(self, folder: Path) -> None:
        self.prm.save(folder)
        settings = self.prm.settings.model_dump() | {"backbone": self.prm.kind, "threshold": self.threshold}
        SavedPrm(folder, self.kind, settings, self.calibration).write()

    @property
    def calibration(self) -> Calibration:
        return self.prm.calibration

    @calibration.setter
    def calibration(self, calibration: Calibration) -> None:
        self.prm.calibration = calibration

    def score(self, traces: Sequence[Trace]) -> list[Verdict]:
        if not self.threshold:
            return [replace(v, trajectory=None, searched=(True,) * len(v.scores)) for v in self.prm.score(traces)]
        stepwise = _StepwiseAgent(self.prm, self.threshold)
        for depth in range(1, max((len(trace.steps) for trace in traces), default=0) + 1):
            stepwise([Trace(trace.query, trace.steps[:depth]) for trace in traces if len(trace.steps) >= depth])
        return join_steps(map(prefixes, traces), stepwise.verdicts)

    def last_step_scorer(self) -> LastStepScorer:
        return _StepwiseAgent(self.prm, self.threshold)


class _StepwiseAgent:
    """A step is read after the earlier ones, each with the evidence that was chosen for it then."""

    def __init__(self, prm: Classifier, threshold: float) -> None:
        self._threshold, self._read = threshold, prm.last_step_reader()
        self._open_book, self._closed_book = prm.retriever, prm.retriever.closed_book()
        self.verdicts: dict[Trace, Verdict] = {}
        """On the last step of each trace so far. `trajectory` is what the search head says."""

    def __call__(self, traces: Sequence[Trace]) -> list[Verdict]:
        new = [trace for trace in dict.fromkeys(traces) if trace not in self.verdicts]
        if earlier := [Trace(trace.query, trace.steps[:-1]) for trace in new if len(trace.steps) > 1]:
            self(earlier)
        new = [trace for trace in new if trace not in self.verdicts]
        if new and self._threshold:
            self._score(new, self._closed_book)
            new = [trace for trace in new if (self.verdicts[trace].trajectory or 0.0) >= self._threshold]
        if new:
            self._score(new, self._open_book)
        return [replace(self.verdicts[trace], trajectory=None) for trace in traces]

    def _score(self, traces: Sequence[Trace], retriever: Retriever) -> None:
        evidence = []
        for trace in traces:
            earlier = [self.verdicts[prefix].evidence[0] for prefix in prefixes(trace)[:-1]]
            evidence.append([*earlier, retriever.evidence(trace.query, trace.steps[-1], trace.steps[:-1])])
        for trace, verdict in zip(traces, self._read(traces, evidence), strict=True):
            tokens = verdict.tokens + (self.verdicts[trace].tokens if trace in self.verdicts else 0)
            self.verdicts[trace] = replace(verdict, tokens=tokens, searched=(retriever is self._open_book,))
