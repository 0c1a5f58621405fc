"""The process reward agent (PRA): at each step it decides whether to search its knowledge base, then scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from rlprm.models.loading import Placement
from rlprm.scorers.base import LastStepScorer
from rlprm.scorers.classifier import CausalPRM, Classifier, ReadingSettings
from rlprm.scorers.encoder import GroundedPRM
from rlprm.scorers.evidence import Retriever
from rlprm.scorers.saved import Calibration, SavedPrm
from rlprm.types import Trace, Verdict

SEARCH = 1
"""The head beside the step's score: the probability that the knowledge base would change that score."""


class _SavedAgent(ReadingSettings):
    backbone: Literal["encoder", "causal"]
    threshold: float = Field(ge=0, le=1)


@dataclass
class Agent:
    prm: Classifier
    threshold: float = 0.0
    """It searches if the search head says this much. At 0 it always does, and is spared the pass that decides."""

    kind = "agent"
    prefix_only = True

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
        session = _Session(self)
        for depth in range(1, max((len(trace.steps) for trace in traces), default=0) + 1):
            session([Trace(trace.query, trace.steps[:depth]) for trace in traces if len(trace.steps) >= depth])
        unpaid = {prefix: verdict.tokens for prefix, verdict in session.verdicts.items()}
        return [
            Verdict(
                scores=tuple(session.verdicts[prefix].scores[0] for prefix in prefixes),
                evidence=tuple(session.verdicts[prefix].evidence[0] for prefix in prefixes),
                searched=tuple(session.verdicts[prefix].searched[0] for prefix in prefixes),
                tokens=sum(unpaid.pop(prefix, 0) for prefix in prefixes),
            )
            for prefixes in map(_prefixes, traces)
        ]

    def follow(self) -> LastStepScorer:
        return _Session(self)


class _Session:
    """A step is read after the earlier ones, each with the evidence that was chosen for it then."""

    def __init__(self, agent: Agent) -> None:
        self._prm, self._threshold, self._read = agent.prm, agent.threshold, agent.prm.last_step_reader()
        self._closed_book = agent.prm.retriever.closed_book()
        self.verdicts: dict[Trace, Verdict] = {}
        """On the last step of each trace so far."""

    def __call__(self, traces: Sequence[Trace]) -> list[Verdict]:
        new = [trace for trace in dict.fromkeys(traces) if trace not in self.verdicts]
        if earlier := [Trace(trace.query, trace.steps[:-1]) for trace in new if len(trace.steps) > 1]:
            self(earlier)
        new = [trace for trace in new if trace not in self.verdicts]
        if self._threshold:
            needs = self._judge(new, self._closed_book)
            new = [trace for trace, need in zip(new, needs, strict=True) if need >= self._threshold]
        self._judge(new, self._prm.retriever)
        return [self.verdicts[trace] for trace in traces]

    def _judge(self, traces: Sequence[Trace], retriever: Retriever) -> list[float]:
        """Notes a verdict on each trace, and returns what the search head says."""
        if not traces:
            return []
        evidence = [
            [
                *(self.verdicts[prefix].evidence[0] for prefix in _prefixes(trace)[:-1]),
                retriever.evidence(trace.query, trace.steps[-1]),
            ]
            for trace in traces
        ]
        readings = self._read(traces, evidence)
        for trace, found, reading in zip(traces, evidence, readings, strict=True):
            verdict = self._prm.last_verdict(reading, found[-1])
            tokens = verdict.tokens + (self.verdicts[trace].tokens if trace in self.verdicts else 0)
            self.verdicts[trace] = replace(verdict, tokens=tokens, searched=(retriever is not self._closed_book,))
        return [reading.heads[SEARCH] if reading else 0.0 for reading in readings]


def _prefixes(trace: Trace) -> list[Trace]:
    return [Trace(trace.query, trace.steps[: end + 1]) for end in range(len(trace.steps))]
