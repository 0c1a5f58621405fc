"""A policy that is sampled from and never trained."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlprm.rollout.backend import Backend
from rlprm.rollout.chains import Chains, Seed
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
        chains, together = replace(self.chains, size=size), max(self.batch_size // size, 1)
        return [
            group
            for start in range(0, len(problems), together)
            for group in chains.sample(
                self.backend, problems[start : start + together], seeds[start : start + together]
            )
        ]

    def at(self, temperature: float) -> "FrozenPolicy":
        sampling = replace(self.chains.sampling, temperature=temperature)
        return replace(self, chains=replace(self.chains, sampling=sampling))
