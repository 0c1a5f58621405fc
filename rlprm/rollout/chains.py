"""Groups of independent rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from rlprm.rollout.backend import Backend
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.sampling import Request, Sampling
from rlprm.rollout.steps import StepSettings, cut_steps
from rlprm.types import Group, Problem


@dataclass(frozen=True)
class Chains:
    prompter: Prompter
    sampling: Sampling
    steps: StepSettings
    size: int
    """Rollouts in a group."""

    def sample(self, backend: Backend, problems: Sequence[Problem], seeds: Sequence[tuple[int, ...]]) -> list[Group]:
        """A group for each problem, drawn from that problem's seed."""
        prompts = [self.prompter.prompt(problem) for problem in problems]
        encoded = [self.prompter.encode(prompt) for prompt in prompts]
        requests = [
            Request(ids, (*seed, sample))
            for ids, seed in zip(encoded, seeds, strict=True)
            for sample in range(self.size)
        ]
        continuations = iter(backend.extend(requests, self.sampling))

        decode = partial(self.prompter.tokenizer.decode, clean_up_tokenization_spaces=False)
        groups = []
        for problem, prompt, ids in zip(problems, prompts, encoded, strict=True):
            thinking = self.prompter.opens_thought(ids)
            rollouts = [cut_steps(next(continuations), decode, self.steps, thinking) for _ in range(self.size)]
            groups.append(Group(problem, prompt, ids, tuple(rollouts)))
        return groups
