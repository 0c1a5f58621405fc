"""Groups whose rollouts fork from each other at step boundaries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, cycle, islice, zip_longest
from typing import Literal

import numpy as np
from pydantic import Field

from rlprm.credit.tree import Forest
from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains, Seed, Start
from rlprm.settings import Settings
from rlprm.types import Fork, Group, Problem


class TreeSettings(Settings):
    """Forks are added in rounds until a group has `num_generations` leaves, or its budget is spent."""

    chains: int = Field(default=2, gt=0)
    """Rollouts sampled from the prompt, each of which starts a tree."""
    forks: int = Field(default=2, gt=0)
    """In each tree, each round."""
    choose: Literal["random", "entropy"] = "random"
    """Before a step drawn uniformly, or before the steps about which the policy was least sure."""
    budget: int | None = Field(default=None, gt=0)
    """Sampled tokens for a group. A fork is made only if a branch as long as the rest of its trunk would fit."""


@dataclass(frozen=True)
class Trees:
    chains: Chains
    settings: TreeSettings

    def sample(self, backend: Backend, problems: Sequence[Problem], seeds: Sequence[Seed]) -> list[Group]:
        groups = replace(self.chains, size=self.settings.chains).sample(backend, problems, seeds)
        for number in count():
            starts = [
                (index, Start(group, (*seed, leaf), fork))
                for index, (group, seed) in enumerate(zip(groups, seeds, strict=True))
                for leaf, fork in enumerate(self._next_forks(group, (*seed, 0, 0, number)), start=len(group.rollouts))
            ]
            if not starts:
                break
            branches = self.chains.complete(backend, [start for _, start in starts])
            for (index, _), branch in zip(starts, branches, strict=True):
                groups[index] = replace(groups[index], rollouts=(*groups[index].rollouts, branch))
        return groups

    def _next_forks(self, group: Group, seed: Seed) -> list[Fork]:
        """The trees take turns, so that a limit cuts them short alike."""
        rng = np.random.default_rng(seed)
        by_tree = [self._choose(group, places, rng) for places in _fork_places(group)]
        wanted = filter(None, chain(*zip_longest(*by_tree)))
        return list(islice(self._affordable(group, wanted), self.chains.size - len(group.rollouts)))

    def _choose(self, group: Group, places: list[Fork], rng: np.random.Generator) -> list[Fork]:
        if self.settings.choose == "random":
            return [places[index] for index in rng.integers(len(places), size=self.settings.forks)]

        def uncertainty(place: Fork) -> float:
            """Shared among the branches that the place has already, so that later rounds look elsewhere too."""
            taken = sum(rollout.fork == place for rollout in group.rollouts)
            return group.rollouts[place.trunk].steps[place.steps].entropy / (1 + taken)

        return list(islice(cycle(sorted(places, key=uncertainty, reverse=True)), self.settings.forks))

    def _affordable(self, group: Group, forks: Iterator[Fork]) -> Iterator[Fork]:
        spent = sum(rollout.sampled_tokens for rollout in group.rollouts)
        for fork in forks:
            cost = replace(group.rollouts[fork.trunk], fork=fork).sampled_tokens
            if self.settings.budget is None or spent + cost <= self.settings.budget:
                spent += cost
                yield fork


def _fork_places(group: Group) -> list[list[Fork]]:
    """For each tree, its root and the end of every step that is not a leaf, each once."""
    trees = Forest.of(group.rollouts).trees
    places: dict[int, list[Fork]] = {tree: [] for tree in trees}
    for index, (rollout, tree) in enumerate(zip(group.rollouts, trees, strict=True)):
        first = rollout.fork.steps + 1 if rollout.fork else 0
        places[tree] += [Fork(index, steps) for steps in range(first, len(rollout.steps))]
    return list(places.values())
