"""Which problems each generation batch takes: epoch after epoch through them all, less those that are resting."""

from collections.abc import Iterable, Mapping
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

LONGEST_REST = 8
"""In epochs."""


class Pick(NamedTuple):
    number: int
    """The problem's place in the dataset."""
    epoch: int
    """The epoch that it is taken in."""


class Rest(NamedTuple):
    epochs: int
    until: int
    """The last epoch that the problem sits out."""


class Schedule:
    """Every rank holds the same one, so each must tell it of all ranks' groups."""

    def __init__(self, size: int, per_generation: int, seed: int, shuffle: bool = True) -> None:
        self._size = size
        self._per_generation = per_generation
        self._seed = seed
        self._shuffle = shuffle
        self._ordered_epoch, self._order = -1, np.arange(size)
        self.restore({})

    def deal(self, generation: int) -> list[Pick]:
        """A problem for each group of a batch. When many rest, epochs are short, so this ends soon."""
        first = generation * self._per_generation + self._skipped
        awake = ((place, pick) for place in count(first) if not self._is_resting(pick := self._pick_at(place)))
        places, picks = zip(*islice(awake, self._per_generation), strict=True)
        self._skipped += places[-1] + 1 - first - len(places)
        self._epoch = picks[-1].epoch
        return list(picks)

    def stand_in(self, generation: int, slot: int, attempt: int) -> Pick:
        """A random problem that is not resting, in place of a flat group of the latest deal. The order stays."""
        rng = np.random.default_rng((self._seed, generation, slot, attempt))
        while self._is_resting(pick := Pick(int(rng.integers(self._size)), self._epoch)):
            pass  # it ends, since the deal's last problem is awake
        return pick

    def note(self, results: Iterable[tuple[Pick, bool]]) -> None:
        """A problem whose group was settled sits out the next epoch, and twice as many each time in a row."""
        for pick, is_settled in results:
            last = self._rests.pop(pick.number, None)
            if is_settled:
                epochs = min(2 * last.epochs, LONGEST_REST) if last else 1
                self._rests[pick.number] = Rest(epochs, pick.epoch + epochs)

    @property
    def resting(self) -> int:
        return sum(rest.until >= self._epoch for rest in self._rests.values())

    def state(self) -> dict[str, Any]:
        """JSON data."""
        return {"skipped": self._skipped, "rests": [[number, *rest] for number, rest in self._rests.items()]}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._skipped: int = state.get("skipped", 0)
        self._rests = {number: Rest(*rest) for number, *rest in state.get("rests", ())}
        self._epoch = 0

    def _is_resting(self, pick: Pick) -> bool:
        return pick.number in self._rests and pick.epoch <= self._rests[pick.number].until

    def _pick_at(self, place: int) -> Pick:
        epoch, index = divmod(place, self._size)
        if self._shuffle and epoch != self._ordered_epoch:
            self._ordered_epoch = epoch
            self._order = np.random.default_rng((self._seed, epoch)).permutation(self._size)
        return Pick(int(self._order[index]), epoch)
