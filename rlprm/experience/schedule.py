"""Which problems each round of sampling takes: pass after pass through them all, less those that are resting."""

from collections.abc import Iterable, Mapping
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

LONGEST_REST = 8
"""In passes."""


class Turn(NamedTuple):
    number: int
    """The problem's place in the dataset."""
    lap: int
    """The pass that it is taken in."""


class Rest(NamedTuple):
    passes: int
    until: int
    """The last pass that the problem sits out."""


class Schedule:
    """Every rank holds the same one, so each must tell it of all ranks' groups."""

    def __init__(self, size: int, per_generation: int, seed: int, shuffle: bool = True) -> None:
        self._size = size
        self._per_generation = per_generation
        self._seed = seed
        self._shuffle = shuffle
        self._ordered_lap, self._order = -1, np.arange(size)
        self.restore({})

    def deal(self, generation: int) -> list[Turn]:
        """A turn for each group of a round. When many rest, passes are short, so the next turn is never far off."""
        first = generation * self._per_generation + self._skipped
        awake = ((place, turn) for place in count(first) if not self._is_resting(turn := self._turn_at(place)))
        places, turns = zip(*islice(awake, self._per_generation), strict=True)
        self._skipped += places[-1] + 1 - first - len(places)
        self._lap = turns[-1].lap
        return list(turns)

    def stand_in(self, generation: int, slot: int, attempt: int) -> Turn:
        """A random problem that is not resting, in place of a flat group of the latest deal. The order stays."""
        rng = np.random.default_rng((self._seed, generation, slot, attempt))
        while self._is_resting(turn := Turn(int(rng.integers(self._size)), self._lap)):
            pass  # it ends, since the deal's last problem is awake
        return turn

    def note(self, results: Iterable[tuple[Turn, bool]]) -> None:
        """A problem whose group was settled sits out the next pass, and twice as many each time in a row."""
        for turn, is_settled in results:
            last = self._rests.pop(turn.number, None)
            if is_settled:
                passes = min(2 * last.passes, LONGEST_REST) if last else 1
                self._rests[turn.number] = Rest(passes, turn.lap + passes)

    @property
    def resting(self) -> int:
        return sum(rest.until >= self._lap for rest in self._rests.values())

    def state(self) -> dict[str, Any]:
        """JSON data."""
        return {"skipped": self._skipped, "rests": [[number, *rest] for number, rest in self._rests.items()]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._skipped: int = state.get("skipped", 0)
        self._rests = {number: Rest(*rest) for number, *rest in state.get("rests", ())}
        self._lap = 0

    def _is_resting(self, turn: Turn) -> bool:
        return turn.number in self._rests and turn.lap <= self._rests[turn.number].until

    def _turn_at(self, place: int) -> Turn:
        lap, index = divmod(place, self._size)
        if self._shuffle and lap != self._ordered_lap:
            self._ordered_lap = lap
            self._order = np.random.default_rng((self._seed, lap)).permutation(self._size)
        return Turn(int(self._order[index]), lap)
