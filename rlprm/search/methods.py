"""The search methods, each written for one question.

A method is a generator. It yields what it needs sampled or scored, so that the engine can batch many questions.
"""

from collections.abc import Callable, Collection, Container, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from math import inf
from time import perf_counter
from typing import Any, Literal, TypeVar
from zlib import crc32

from rlprm.scorers.base import Aggregation
from rlprm.search.base import Branch, Budget, Cost, Method, ScoredStep, SearchResult, SearchSettings
from rlprm.tasks.answers import first_spellings
from rlprm.types import Group, Trace, Verdict

Need = Literal["chains", "steps", "whole_verdicts", "last_verdicts"]

Value = TypeVar("Value")
Plan = Generator[tuple[Need, list[Any]], list[Any], Value]

_WAVE_GROWTH = 3
_NEVER_RISING = ("product", "min")


@dataclass(frozen=True)
class Expansion:
    """A request to grow a branch."""

    group: Group
    parent: Branch
    seed: tuple[int, ...]
    max_tokens: int


class QuestionState:
    """One question's search: the scores that it has, and what it has spent."""

    def __init__(self, group: Group, budget: Budget, seed: int, longest: int) -> None:
        """`group` has the prompt. `longest` is the most tokens that a completion may have."""
        self.group, self.budget, self.cost = group, budget, Cost()
        self.deadline = perf_counter() + (budget.seconds or inf)
        query = group.problem.query
        self._seed = (seed, crc32(f"{query.asked}\n{query.context}".encode(errors="replace")))
        self._longest, self._sampled = longest, 0
        self._longest_seen: dict[Need, int] = {}
        self._scored: dict[tuple[str, ...], ScoredStep] = {}
        self._scored_whole: dict[tuple[str, ...], dict[str, Any]] = {}

    @property
    def tokens_left(self) -> float:
        return (self.budget.tokens or inf) - self.cost.policy_tokens

    @property
    def is_late(self) -> bool:
        return perf_counter() >= self.deadline

    @property
    def is_spent(self) -> bool:
        return self.tokens_left <= 0 or self.is_late

    def chains(self, count: int, scored: bool) -> Plan[list[Branch]]:
        """Whole answers. Each wave is scored before the next, which may take all the time that is left."""
        return self._sample("chains", [Branch()] * count, share=1.0, then=self.score if scored else None)

    def next_steps(self, parents: Sequence[Branch], share: float = 1.0) -> Plan[list[Branch]]:
        """Each parent with one more step, scored. The last go without if `share` of the budget is too little."""
        children = yield from self._sample("steps", parents, share)
        if (new := self._traces(children, self._scored)) and not self.is_late:
            verdicts = yield "last_verdicts", new
            for trace, verdict in zip(new, verdicts, strict=True):
                self._record(trace, verdict, first=len(trace.steps) - 1)
        return [self._with_scores(child) for child in children if not child.steps or child.texts in self._scored]

    def score(self, branches: Sequence[Branch]) -> Plan[list[Branch]]:
        """Each as a whole, after the fact. Past the deadline, new ones stay unscored."""
        if (new := self._traces(branches, self._scored_whole)) and not self.is_late:
            verdicts = yield "whole_verdicts", new
            for trace, verdict in zip(new, verdicts, strict=True):
                steps = self._record(trace, verdict, first=0)
                self._scored_whole[trace.steps] = {"steps": steps, "trajectory": verdict and verdict.trajectory}
        return [replace(branch, **self._scored_whole.get(branch.texts, {})) for branch in branches]

    def result(self, chosen: Branch, branches: Iterable[Branch]) -> SearchResult:
        others = list(branches)
        if chosen in others:
            others.remove(chosen)
        return SearchResult(chosen, tuple(others), replace(self.cost), self.is_spent)

    def _sample(
        self,
        need: Need,
        parents: Sequence[Branch],
        share: float,
        then: Callable[[list[Branch]], Plan[list[Branch]]] | None = None,
    ) -> Plan[list[Branch]]:
        """Under a budget it samples in waves, so that a few finish and not many are cut. The first always runs."""
        tokens, now = self.tokens_left * share, perf_counter()
        until, children = now + (self.deadline - now) * share, list[Branch]()
        while len(children) < len(parents) and not self.is_spent:
            if children and (tokens <= 0 or perf_counter() >= until):
                break
            size = len(parents) - len(children)
            if self.budget.tokens:
                size = min(size, max(int(tokens // (self._longest_seen.get(need) or self._longest)), 1))
            if self.budget.seconds:
                size = min(size, max(_WAVE_GROWTH * self._sampled, 1))
            wave = enumerate(parents[len(children) :][:size], start=self._sampled)
            limit = int(min(self.tokens_left / size, self._longest))
            sampled = yield need, [Expansion(self.group, parent, (*self._seed, n), limit) for n, parent in wave]
            new, lengths = [child for child, _ in sampled], [length for _, length in sampled]
            tokens -= sum(lengths)
            self.cost.policy_tokens += sum(lengths)
            self._longest_seen[need] = max(self._longest_seen.get(need, 0), *lengths)
            self._sampled += size
            children += (yield from then(new)) if then else new
        return children

    def _traces(self, branches: Iterable[Branch], known: Container[tuple[str, ...]]) -> list[Trace]:
        texts = dict.fromkeys(branch.texts for branch in branches if branch.steps)
        return [Trace(self.group.problem.query, steps) for steps in texts if steps not in known]

    def _record(self, trace: Trace, verdict: Verdict | None, first: int) -> tuple[ScoredStep, ...]:
        """Takes a verdict on the steps from `first` on."""
        texts = trace.steps[first:]
        verdict = verdict or Verdict((None,) * len(texts))
        evidence, critiques = verdict.evidence or [()] * len(texts), verdict.critiques or [""] * len(texts)
        by_step = zip(texts, verdict.scores, evidence, critiques, verdict.searched or [None] * len(texts), strict=True)
        steps = tuple(ScoredStep(*parts) for parts in by_step)
        self.cost.scorer_tokens += verdict.tokens
        for end, step in enumerate(steps, start=first + 1):
            if trace.steps[:end] not in self._scored:
                self._scored[trace.steps[:end]] = step
                self.cost.scored_steps += step.score is not None
                self.cost.unscored_steps += step.score is None
                self.cost.retrievals += bool(step.searched)
        return steps

    def _with_scores(self, branch: Branch) -> Branch:
        return replace(branch, steps=(*branch.steps[:-1], self._scored[branch.texts])) if branch.steps else branch


def sample(state: QuestionState, settings: SearchSettings, methods: Collection[Method]) -> Plan[list[SearchResult]]:
    """A result for each method, from the same samples. A majority does not pay for the scoring."""
    branches = yield from state.chains(settings.n, scored=bool(state.budget.seconds) and "majority" not in methods)
    results = {"majority": state.result(majority(branches), branches)}
    if set(methods) - {"majority"}:
        branches = yield from state.score(branches)
        results["best_of_n"] = state.result(best(branches, settings.total), branches)
        results["weighted_vote"] = state.result(weighted_vote(branches, settings.total), branches)
    return [results[method] for method in methods]


def beam(state: QuestionState, settings: SearchSettings) -> Plan[list[SearchResult]]:
    """`n` candidates for each step, shared among the open branches. Finished ones stay in the beam as they are."""
    rule, fallback = settings.beam_total, (yield from _fallback(state))
    kept, dropped = [Branch()], list[Branch]()
    for depth in range(settings.max_steps):
        growing = [branch for branch in kept if branch.state == "open"]
        is_settled = rule in _NEVER_RISING and kept[0].answer is not None
        if not growing or is_settled or state.is_spent:
            break
        steps_left = max(len(fallback[0].steps) - depth, 2) if fallback else 1
        children = yield from state.next_steps(list(islice(cycle(growing), settings.n)), share=1 / steps_left)
        pool = dict.fromkeys([*(branch for branch in kept if branch.state != "open"), *children])
        ranked = sorted(pool, key=lambda b: (b.state == "open" or b.answer is not None, _rank(b, rule)), reverse=True)
        kept, dropped = ranked[: settings.beam_width] or kept, dropped + ranked[settings.beam_width :]
    answered = [branch for branch in (*kept, *dropped, *fallback) if branch.answer is not None]
    return [state.result(best(answered or kept, rule), dict.fromkeys([*dropped, *kept, *fallback]))]


def reject(state: QuestionState, settings: SearchSettings) -> Plan[list[SearchResult]]:
    """StepWiser's reset: a step that scores under `accept` is sampled again. If all `n` attempts do, the best stays."""

    def passes(attempt: Branch) -> bool:
        """A step that could not be scored is not held against it. Ending without an answer is."""
        is_viable = attempt.state == "open" or attempt.answer is not None
        return is_viable and all(step.score is None or step.score >= settings.accept for step in attempt.steps[-1:])

    fallback = yield from _fallback(state)
    branch, dropped = Branch(), list[Branch]()
    for _ in range(settings.max_steps):
        if branch.state != "open" or state.is_spent:
            break
        attempts: list[Branch] = []
        while len(attempts) < settings.n and not state.is_spent and not any(map(passes, attempts)):
            attempts += yield from state.next_steps([branch])
        branch = max(attempts, key=lambda a: (passes(a), _rank(Branch(a.steps[-1:]), "last")), default=branch)
        dropped += [attempt for attempt in attempts if attempt != branch]
    chosen = branch if branch.answer is not None else best([branch, *fallback], "min")
    return [state.result(chosen, dict.fromkeys([*dropped, branch, *fallback]))]


def _fallback(state: QuestionState) -> Plan[list[Branch]]:
    """Under a budget, one unguided answer comes first. It is there to fall back on, and shows how deep answers go."""
    has_budget = state.budget.tokens or state.budget.seconds
    return state.chains(1 if has_budget else 0, scored=True)


def _rank(branch: Branch, rule: Aggregation) -> float:
    """One that could not be scored comes after all that could."""
    total = branch.total(rule)
    return -inf if total is None else total


def best(branches: Sequence[Branch], rule: Aggregation) -> Branch:
    """A branch with an answer, if there is one. Of equals, the first."""
    return max(branches, key=lambda branch: (branch.answer is not None, _rank(branch, rule)), default=Branch())


def majority(branches: Sequence[Branch]) -> Branch:
    return _winners(branches, lambda _: 1.0)[0]


def weighted_vote(branches: Sequence[Branch], rule: Aggregation) -> Branch:
    """Med-PRM's SC+RM: the best branch for the answer whose branches' scores have the largest sum."""
    return best(_winners(branches, lambda branch: branch.total(rule) or 0.0), rule)


def _winners(branches: Sequence[Branch], weight: Callable[[Branch], float]) -> Sequence[Branch]:
    """The branches of the winning answer. A tie goes to the one with more branches, then to the first."""
    votes: dict[str, list[Branch]] = {}
    for branch, answer in zip(branches, first_spellings([branch.answer for branch in branches]), strict=True):
        if answer is not None:
            votes.setdefault(answer, []).append(branch)
    return max(votes.values(), key=lambda own: (sum(map(weight, own)), len(own)), default=branches or [Branch()])
