"""Sampling groups of independent rollouts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, count, islice
from operator import attrgetter
from typing import Protocol

from more_itertools import map_reduce, sliced
from tqdm.auto import tqdm

from rlprm.rollout.backend import Backend, Continuation, Detour, Request, Sampling
from rlprm.rollout.environments import observed
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import Draft, StepSettings, cut_steps
from rlprm.rollout.toolbox import Toolbox, Turn
from rlprm.tools.environments import Session
from rlprm.types import Fork, Group, Problem, Rollout

logger = logging.getLogger(__name__)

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
class _Attempt:
    """A rollout while it is being sampled."""

    start: Start
    group: Group
    """With this rollout's own prompt."""
    prompter: Prompter
    draft: Draft
    session: Session | None

    @property
    def spent(self) -> int:
        """As in TRL, an environment's output counts. So an episode needs no limit on its turns to fit the context."""
        return self.start.withheld + (len(self.draft.ids) if self.session else self.draft.spent)

    @property
    def is_lost(self) -> bool:
        return bool(self.session and self.session.fault)

    def request(self, turn: int) -> Request:
        prefix, start = (*self.group.prompt_ids, *self.draft.ids), self.start
        return Request(prefix, (*start.seed, turn) if turn else start.seed, self.spent, None if turn else start.detour)

    def add(self, request: Request, added: Continuation, limit: int) -> Turn:
        self.draft.add(added)
        turn = Turn(self.group.problem.query, request.prefix, added, self.draft)
        return replace(turn, own_tools=self.session.tools, room=limit - self.spent) if self.session else turn

    def end_turn(self) -> None:
        if self.session:
            self.session.end_turn(self.draft.calls)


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
        attempts = list(map(self._begin, starts))
        for prompter, own in map_reduce(attempts, attrgetter("prompter")).items():
            self._take_turns(backend, prompter.toolbox, own)
        rollouts = list(map(self._finish, attempts))
        if faults := [each.episode.fault for each in rollouts if each.episode and each.is_lost]:
            logger.warning("The environment lost %d of %d episodes: %s.", len(faults), len(rollouts), faults[0])
        return rollouts

    def empty_group(self, problem: Problem) -> Group:
        prompter = self.prompter.of(problem)
        prompt = prompter.prompt(problem)
        given = prompter.encode_text(self.steps.begun(problem.query.given))
        return Group(problem, prompt, prompter.encode(prompt) + given, ())

    def _begin(self, start: Start) -> _Attempt:
        group, fork, session = start.group, start.fork, None
        trunk = group.rollouts[fork.trunk] if fork else None
        if fork and trunk and trunk.episode and trunk.episode.session.observation is not None:
            group, session = group.seen_by(trunk), trunk.episode.session.fork(fork.steps)
        elif environments := self.prompter.environments:
            # A seed's last part tells a group's rollouts apart. Greedy ones get the same task whoever asks.
            session = environments.begin(group.problem, start.seed[:-1] if self.sampling.temperature else ())
            group = self.empty_group(observed(group.problem, self.prompter.as_text(session.observation or "")))
        draft = Draft(trunk.steps[: fork.steps] if fork and trunk else ())
        if session and session.fault:  # a rollout must have a token of its own
            draft.add(Continuation([self.prompter.end_token], finish="end"))
        return _Attempt(start, group, self.prompter.of(group.problem), draft, session)

    def _take_turns(self, backend: Backend, toolbox: Toolbox | None, active: list[_Attempt]) -> None:
        sampling, most = self.sampling, self.sampling.max_tokens
        if toolbox:
            sampling = replace(sampling, stop=toolbox.dialect.stops, stop_texts=toolbox.dialect.stop_texts)
        for number in count():
            if not (active := [each for each in active if each.spent < most and not each.is_lost]):
                return
            requests = [each.request(number) for each in active]
            added = backend.extend(requests, sampling)
            turns = [each.add(asked, own, most) for each, asked, own in zip(active, requests, added, strict=True)]
            replied = toolbox.answer(turns) if toolbox else [False] * len(turns)
            active = list(compress(active, replied))
            for each in active:
                each.end_turn()

    def _finish(self, attempt: _Attempt) -> Rollout:
        group, session, environments = attempt.group, attempt.session, self.prompter.environments
        is_thinking = self.prompter.opens_thought(group.prompt_ids)
        rollout = cut_steps(attempt.draft, self.prompter.tokenizer, self.steps, is_thinking, by_turn=bool(session))
        episode = environments.episode(session, group) if environments and session else None
        return replace(rollout, fork=attempt.start.fork, episode=episode)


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
        """In an earlier batch's cache, every prompt's row would grow as long as those of the few that go on.

        An environment's instances are let go, for the next batch to use.
        """
        self.forget()
        rollouts = self.chains.complete(self.backend, starts)
        return [replace(r, episode=replace(r.episode, environment=None)) if r.episode else r for r in rollouts]

    def at(self, temperature: float) -> "FrozenPolicy":
        sampling = replace(self.chains.sampling, temperature=temperature)
        return replace(self, chains=replace(self.chains, sampling=sampling))
