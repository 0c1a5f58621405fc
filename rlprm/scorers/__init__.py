"""Step scorers, for inference only."""

from collections.abc import Sequence
from typing import Protocol

from rlprm.types import Trace, Verdict


class StepScorer(Protocol):
    """Anything that gives a verdict on each trace."""

    def score(self, traces: Sequence[Trace]) -> Sequence[Verdict | None]:
        """A verdict for each trace, in order; None where there is none to give."""
