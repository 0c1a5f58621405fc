"""Which problems each round of sampling takes. It is a function of the round's number, so there is no state to save."""

from collections.abc import Sequence

import numpy as np

from rlprm.types import Problem


class Schedule:
    def __init__(self, problems: Sequence[Problem], per_generation: int, seed: int, shuffle: bool = True) -> None:
        self._problems = problems
        self._per_generation = per_generation
        self._seed = seed
        self._shuffle = shuffle
        self._epoch, self._order = -1, np.arange(len(problems))

    def problem(self, generation: int, slot: int, attempt: int = 0) -> Problem:
        """The problem for one group of a round. Later attempts replace a flat group, and leave the order as it is."""
        if attempt:
            rng = np.random.default_rng((self._seed, generation, slot, attempt))
            return self._problems[int(rng.integers(len(self._problems)))]
        epoch, place = divmod(generation * self._per_generation + slot, len(self._problems))
        if self._shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng((self._seed, epoch)).permutation(len(self._order))
        return self._problems[self._order[place]]
