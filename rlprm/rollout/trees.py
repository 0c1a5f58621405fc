"""Groups whose rollouts fork from each other."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, cycle, islice, zip_longest
from typing import Literal

import numpy as np
from pydantic import Field

from rlprm.credit.tree import Forest
from rlprm.rollout.backend import Backend, Detour
from rlprm.rollout.chains import Chains, Seed, Start
from rlprm.rollout.grading import Grader
from rlprm.settings import Settings
from rlprm.types import Fork, Group, Problem

_LEAST_UNTRIED = 1e-3
"""A choice whose other tokens have less probability than this is taken to be settled."""

Branch = tuple[Fork, Detour | None]


class TreeSettings(Settings):
    """Forks are added in rounds until a group has `num_generations` leaves, or its budget is spent."""

    chains: int = Field(default=2, gt=0)
    """Rollouts sampled from the prompt, each of which starts a tree."""
    forks: int = Field(default=2, gt=0)
    """Each round, in each tree; or under `choose: untried`, in the whole group."""
    choose: Literal["random", "entropy", "untried"] = "random"
    """Where to fork: before any step, before the least sure steps, or onto the likeliest paths not yet taken."""
    until_solved: bool = False
    """A group stops growing once one of its answers is right."""
    budget: int | None = Field(default=None, gt=0)
    """Sampled tokens for a group. A fork is made only if a branch as long as the rest of its trunk would fit."""


@dataclass(frozen=True)
class Trees:
    chains: Chains
    settings: TreeSettings
    grader: Grader = field(default_factory=Grader)

    def sample(self, backend: Backend, problems: Sequence[Problem], seeds: Sequence[Seed]) -> list[Group]:
        groups = replace(self.chains, size=self.settings.chains).sample(backend, problems, seeds)
        for number in count():
            starts = [
                (index, Start(group, (*seed, leaf), fork, detour=detour))
                for index, (group, seed) in enumerate(zip(groups, seeds, strict=True))
                for leaf, (fork, detour) in enumerate(self._branches(group, (*seed, 0, 0, number)), len(group.rollouts))
            ]
            if not starts:
                break
            branches = self.chains.complete(backend, [start for _, start in starts])
            for (index, _), branch in zip(starts, branches, strict=True):
                groups[index] = replace(groups[index], rollouts=(*groups[index].rollouts, branch))
        return groups

    def _branches(self, group: Group, seed: Seed) -> list[Branch]:
        settings, rng = self.settings, np.random.default_rng(seed)
        if settings.until_solved and any(self.grader.grade(group.problem, each).correct for each in group.rollouts):
            return []
        if settings.choose == "untried":
            wanted = _likeliest_untried(group)[: settings.forks]
        else:  # the trees take turns, so that a limit cuts them short alike
            by_tree = [self._choose(group, places, rng) for places in _fork_places(group)]
            wanted = [(fork, None) for fork in chain(*zip_longest(*by_tree)) if fork]
        return list(islice(self._affordable(group, wanted), self.chains.size - len(group.rollouts)))

    def _choose(self, group: Group, places: list[Fork], rng: np.random.Generator) -> list[Fork]:
        if self.settings.choose == "random":
            return [places[index] for index in rng.integers(len(places), size=self.settings.forks)]

        def uncertainty(place: Fork) -> float:
            """Shared among the branches that the place has already, so that later rounds look elsewhere too."""
            taken = sum(rollout.fork == place for rollout in group.rollouts)
            return group.rollouts[place.trunk].steps[place.steps].entropy / (1 + taken)

        return list(islice(cycle(sorted(places, key=uncertainty, reverse=True)), self.settings.forks))

    def _affordable(self, group: Group, branches: Iterable[Branch]) -> Iterator[Branch]:
        spent = sum(rollout.sampled_tokens for rollout in group.rollouts)
        for fork, detour in branches:
            cost = replace(group.rollouts[fork.trunk], fork=fork).sampled_tokens
            if self.settings.budget is None or spent + cost <= self.settings.budget:
                spent += cost
                yield fork, detour


def _fork_places(group: Group) -> list[list[Fork]]:
    """For each tree, its root and the end of every step that is not a leaf, each once."""
    trees = Forest.of(group.rollouts).trees
    places: dict[int, list[Fork]] = {tree: [] for tree in trees}
    for index, (rollout, tree) in enumerate(zip(group.rollouts, trees, strict=True)):
        first = rollout.fork.steps + 1 if rollout.fork else 0
        places[tree] += [Fork(index, steps) for steps in range(first, len(rollout.steps))]
    return list(places.values())


@dataclass
class _Choice:
    """A prefix of one or more rollouts, as a node in the trie of their tokens."""

    fork: Fork
    lead: tuple[int, ...]
    """The tokens between the fork and this choice."""
    chance: float
    """That the policy gets here."""
    untried: float = 1.0
    """The probability of the tokens that no rollout has taken here."""
    taken: list[int] = field(default_factory=list)


def _likeliest_untried(group: Group) -> list[Branch]:
    """Sampling without replacement: each branch differs from all rollouts so far, at the likeliest place to do so.

    A plain fork mostly repeats its trunk's next step, and so pays for tokens that show nothing new.
    """
    choices: dict[int, _Choice] = {}  # by a hash of the prefix
    for index, rollout in enumerate(group.rollouts):
        prefix, chance, start = hash(group.seen_by(rollout).prompt_ids), 1.0, 0
        for number, step in enumerate(rollout.steps):
            # A detour is followed within one turn, so it must end before the step's first tool output.
            turn = min((call.output_tokens.start - start for call in step.calls), default=len(step.ids))
            for place, (token, probability) in enumerate(zip(step.ids, step.probabilities, strict=True)):
                if place < turn:
                    choice = choices.setdefault(prefix, _Choice(Fork(index, number), step.ids[:place], chance))
                    if token not in choice.taken:
                        choice.taken.append(token)
                        choice.untried -= probability
                prefix, chance = hash((prefix, token)), chance * probability
            start += len(step.ids)
    unsettled = (choice for choice in choices.values() if choice.untried > _LEAST_UNTRIED)
    ranked = sorted(unsettled, key=lambda choice: choice.chance * choice.untried, reverse=True)
    return [(choice.fork, Detour(choice.lead, tuple(choice.taken))) for choice in ranked]
