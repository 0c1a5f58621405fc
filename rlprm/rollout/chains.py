"""Sampling groups: as independent chains, or as trees whose rollouts fork at step boundaries."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, cycle, islice, zip_longest
from typing import Literal, Protocol

import numpy as np
from more_itertools import sliced
from pydantic import Field
from tqdm.auto import tqdm

from rlprm.credit.tree import Forest
from rlprm.rollout.backend import Backend, Request, Sampling
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import Draft, StepSettings, cut_steps
from rlprm.rollout.toolbox import Turn
from rlprm.settings import Settings
from rlprm.types import Fork, Group, Problem, Rollout

Seed = tuple[int, ...]


class Strategy(Protocol):
    def sample(self, backend: Backend, problems: Sequence[Problem], seeds: Sequence[Seed]) -> list[Group]:
        """A group for each problem, drawn from that problem's seed."""


@dataclass(frozen=True)
class Start:
    """Where a rollout begins: at its group's prompt, or at a fork in one of its rollouts."""

    group: Group
    seed: Seed
    fork: Fork | None = None
    withheld: int = 0
    """How many tokens fewer than the limit it may take."""


@dataclass(frozen=True)
class Chains:
    prompter: Prompter
    sampling: Sampling
    steps: StepSettings
    size: int
    """Rollouts in a group."""

    def sample(self, backend: Backend, problems: Sequence[Problem], seeds: Sequence[Seed]) -> list[Group]:
        groups = [self.empty_group(problem) for problem in problems]
        starts = [Start(group, (*seed, n)) for group, seed in zip(groups, seeds, strict=True) for n in range(self.size)]
        rollouts = iter(self.complete(backend, starts))
        return [replace(group, rollouts=tuple(islice(rollouts, self.size))) for group in groups]

    def greedy(self, backend: Backend, problems: Sequence[Problem], batch_size: int) -> list[Group]:
        """Groups of one rollout."""
        one = replace(self, sampling=replace(self.sampling, temperature=0), size=1)
        batches = sliced(problems, batch_size)
        return [group for batch in batches for group in one.sample(backend, batch, [(0,)] * len(batch))]

    def complete(self, backend: Backend, starts: Sequence[Start]) -> list[Rollout]:
        drafts = [Draft(s.group.rollouts[s.fork.trunk].steps[: s.fork.steps] if s.fork else ()) for s in starts]
        self._take_turns(backend, list(zip(starts, drafts, strict=True)))
        tokenizer, opens_thought = self.prompter.tokenizer, self.prompter.opens_thought
        return [
            replace(cut_steps(draft, tokenizer, self.steps, opens_thought(start.group.prompt_ids)), fork=start.fork)
            for start, draft in zip(starts, drafts, strict=True)
        ]

    def empty_group(self, problem: Problem) -> Group:
        prompt = self.prompter.prompt(problem)
        given = self.prompter.encode_text(self.steps.begun(problem.query.given))
        return Group(problem, prompt, self.prompter.encode(prompt) + given, ())

    def _take_turns(self, backend: Backend, active: list[tuple[Start, Draft]]) -> None:
        toolbox = self.prompter.toolbox
        sampling = self.sampling
        if toolbox:
            sampling = replace(sampling, stop=toolbox.dialect.stops, stop_texts=toolbox.dialect.stop_texts)
        for number in count():
            requests = [
                Request(
                    (*start.group.prompt_ids, *draft.ids),
                    (*start.seed, number) if number else start.seed,
                    draft.spent + start.withheld,
                )
                for start, draft in active
            ]
            turns, continuations = [], backend.extend(requests, sampling)
            for (start, draft), request, added in zip(active, requests, continuations, strict=True):
                draft.add(added)
                turns.append(Turn(start.group.problem.query, request.prefix, added, draft))
            replied = toolbox.answer(turns) if toolbox else [False] * len(turns)
            active = [
                (start, draft)
                for (start, draft), has_reply in zip(active, replied, strict=True)
                if has_reply and draft.spent + start.withheld < sampling.max_tokens
            ]
            if not active:
                return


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


@dataclass(frozen=True)
class FrozenPolicy:
    """A policy that is sampled from and never trained."""

    name: str
    backend: Backend
    chains: Chains
    batch_size: int = 96
    """Rollouts that are sampled together."""

    def sample(self, problems: Sequence[Problem], size: int, seeds: Sequence[Seed]) -> list[Group]:
        """`size` rollouts for each problem, each going on from the problem's given steps."""
        groups = map(self.chains.empty_group, problems)
        return self.complete([Start(group, seed) for group, seed in zip(groups, seeds, strict=True)], size)

    def complete(self, starts: Sequence[Start], size: int) -> list[Group]:
        """For each start, a group of `size` rollouts that go on from it."""
        copies = [replace(start, seed=(*start.seed, number)) for start in starts for number in range(size)]
        together = max(self.batch_size // size, 1) * size
        batches = tqdm(list(sliced(copies, together)), "Completing", leave=False, unit="batch", delay=60)
        rollouts = tuple(rollout for batch in batches for rollout in self.chains.complete(self.backend, batch))
        return [replace(start.group, rollouts=own) for start, own in zip(starts, sliced(rollouts, size), strict=True)]

    def at(self, temperature: float) -> "FrozenPolicy":
        sampling = replace(self.chains.sampling, temperature=temperature)
        return replace(self, chains=replace(self.chains, sampling=sampling))
