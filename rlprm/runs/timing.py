"""The clock by which costs are counted."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter
from typing import Any


def device_seconds() -> float:
    """The time for which a GPU is held. Without one, the time that cores have worked, which other jobs leave alone."""
    torch = sys.modules.get("torch")  # commands that need no model start faster without it
    return perf_counter() if torch and torch.cuda.is_available() else sum(os.times()[:4])


_OTHER = "other"


class Stopwatch:
    """It goes on from an `earlier` reading. A phase within another takes its time out of that one's."""

    def __init__(self, earlier: Mapping[str, Any]) -> None:
        self._seconds = defaultdict[str, float](float, earlier.get("seconds_by_phase", {}))
        self._phase, self._since = _OTHER, perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._phase
        self._turn_to(name)
        yield
        self._turn_to(outer)

    def read(self) -> dict[str, Any]:
        """As summary.json has it."""
        self._turn_to(self._phase)
        return {"seconds": sum(self._seconds.values()), "seconds_by_phase": dict(self._seconds)}

    def _turn_to(self, phase: str) -> None:
        now = perf_counter()
        self._seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now
