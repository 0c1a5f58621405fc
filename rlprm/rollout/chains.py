"""Sampling groups of independent rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Protocol

from more_itertools import sliced
from tqdm.auto import tqdm

from rlprm.rollout.backend import Backend, Detour, Request, Sampling
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import Draft, StepSettings, cut_steps
from rlprm.rollout.toolbox import Turn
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
    detour: Detour | None = None
    """How its first turn must begin."""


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
                    None if number else start.detour,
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
        rollouts = tuple(rollout for batch in batches for rollout in self._afresh(batch))
        return [replace(start.group, rollouts=own) for start, own in zip(starts, sliced(rollouts, size), strict=True)]

    def forget(self) -> None:
        """Drops any KV cache that the backend keeps."""
        if hasattr(self.backend, "forget"):
            self.backend.forget()

    def _afresh(self, starts: Sequence[Start]) -> list[Rollout]:
        """In an earlier batch's cache, every prompt's row would grow as long as those of the few that go on."""
        self.forget()
        return self.chains.complete(self.backend, starts)

    def at(self, temperature: float) -> "FrozenPolicy":
        sampling = replace(self.chains.sampling, temperature=temperature)
        return replace(self, chains=replace(self.chains, sampling=sampling))
