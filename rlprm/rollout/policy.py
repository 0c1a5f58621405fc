"""A policy that is sampled from and never trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from more_itertools import sliced
from tqdm.auto import tqdm

from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains, Seed, Start
from rlprm.types import Group, Problem


@dataclass(frozen=True)
class FrozenPolicy:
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
