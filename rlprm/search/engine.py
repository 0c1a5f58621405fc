"""Running a search method for many questions at once, and sampling the branches that it asks for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from time import perf_counter
from typing import Any

from more_itertools import sliced

from rlprm.errors import RunError, UserError
from rlprm.rollout.backend import Backend, Continuation, Request, Sampling
from rlprm.rollout.chains import Chains, FrozenPolicy, Start
from rlprm.rollout.remote import EndpointBackend
from rlprm.rollout.steps import THINK_OPEN, token_texts
from rlprm.scorers.agent import Agent
from rlprm.scorers.base import StepScorer, last_step_scorer
from rlprm.search import methods as plans
from rlprm.search.base import STEPWISE, UNSCORED, Branch, Budget, Method, ScoredStep, SearchResult, SearchSettings
from rlprm.search.methods import Expansion, Need, Plan, QuestionState
from rlprm.tasks.answers import final_answer
from rlprm.tasks.layout import has_words, introduces
from rlprm.types import SOLVED, UNSOLVED, Group, Problem

_ON_THE_SAME_SAMPLES: tuple[Method, ...] = ("majority", "best_of_n", "weighted_vote")

Family = tuple[Method, ...]
"""Methods that run together."""
Services = dict[Need, Callable[[list[Any]], Sequence[Any]]]
Sampled = tuple[Branch, int]
"""A branch, and the number of tokens that were sampled for it."""


def families(methods: Sequence[Method], budget: Budget) -> list[Family]:
    """Against the clock a majority runs alone, since it has the time that the others spend on scoring."""
    sharing = set(_ON_THE_SAME_SAMPLES) - ({"majority"} if budget.seconds else set())
    together = tuple(method for method in dict.fromkeys(methods) if method in sharing)
    return list(dict.fromkeys(together if method in together else (method,) for method in methods))


def check_methods(methods: Sequence[Method], has_scorer: bool, has_agent: bool, has_tools: bool) -> None:
    for method in methods:
        if method not in UNSCORED and not has_scorer:
            raise UserError(f"The method {method} needs a scorer. Set search.scorer.")
        if method == "agent" and not has_agent:
            raise UserError("The method agent needs a scorer that is an agent. With any other, use beam.")
        if method in STEPWISE and has_tools:
            raise UserError(f"The method {method} cannot call tools. Use best_of_n, or set `tools` to null.")


@dataclass(frozen=True)
class Engine:
    policy: FrozenPolicy
    scorer: StepScorer | None
    seed: int = 0

    def search(
        self, problems: Sequence[Problem], family: Family, settings: SearchSettings
    ) -> Iterator[list[SearchResult]]:
        """For each problem in turn, a result for each method. They come a batch at a time."""
        policy, scorer = self.policy, self.scorer
        check_methods(family, scorer is not None, isinstance(scorer, Agent), bool(policy.chains.prompter.toolbox))
        if family == ("greedy",):
            policy, settings, family = policy.at(0), settings.model_copy(update={"n": 1}), ("majority",)
        if isinstance(scorer, Agent) and family == ("agent",) and settings.threshold is not None:
            scorer = replace(scorer, threshold=settings.threshold)
        plan: Any = {"beam": plans.beam, "agent": plans.beam, "reject": plans.reject}.get(family[0])
        plan = partial(plan or partial(plans.sample, methods=family), settings=settings)

        lanes = 1 if family == ("reject",) else settings.n
        size = 1 if settings.budget.seconds else max(policy.batch_size // lanes, 1)
        for batch in sliced(problems, size):
            groups = map(policy.chains.empty_group, batch)
            longest = policy.chains.sampling.max_tokens
            states = [QuestionState(group, settings.budget, self.seed, longest) for group in groups]
            yield from _run({each: plan(each) for each in states}, _services(policy, scorer, states[0]))


def _services(policy: FrozenPolicy, scorer: StepScorer | None, first: QuestionState) -> Services:
    """For one batch. The policy's and the scorer's caches last as long as it does."""
    policy.forget()
    backend = policy.backend
    is_cut_off = first.budget.seconds and not isinstance(backend, EndpointBackend)  # a reply comes whole
    sampler = BranchSampler(_DeadlineBackend(backend, first.deadline) if is_cut_off else backend, policy.chains)
    scoring: Services = {"whole_verdicts": scorer.score, "last_verdicts": last_step_scorer(scorer)} if scorer else {}
    return {"chains": sampler.whole, "steps": sampler.step, **scoring}


def _run(running: dict[QuestionState, Plan[list[SearchResult]]], services: Services) -> list[list[SearchResult]]:
    results: dict[QuestionState, list[SearchResult]] = {}
    replies: dict[QuestionState, Any] = dict.fromkeys(running)
    while replies:
        asked: dict[Need, dict[QuestionState, list[Any]]] = {}
        for state, reply in replies.items():
            try:
                need, items = running[state].send(reply)
                asked.setdefault(need, {})[state] = items
            except StopIteration as end:
                results[state] = end.value
        replies = {}
        for need, askers in asked.items():
            start, batch = perf_counter(), [item for items in askers.values() for item in items]
            served = iter(services[need](batch))
            seconds = perf_counter() - start
            for state, items in askers.items():
                replies[state] = list(islice(served, len(items)))
                state.cost.seconds += seconds * len(items) / len(batch)
    return [results[state] for state in running]


@dataclass(frozen=True)
class BranchSampler:
    """Has the policy grow branches to their end, or by one step."""

    backend: Backend
    chains: Chains

    def whole(self, expansions: Sequence[Expansion]) -> list[Sampled]:
        most = self.chains.sampling.max_tokens
        starts = [Start(each.group, each.seed, withheld=most - each.max_tokens) for each in expansions]
        sampled = []
        for each, rollout in zip(expansions, self.chains.complete(self.backend, starts), strict=True):
            branch = Branch(tuple(map(ScoredStep, rollout.step_texts)), "cut", rollout.response)
            if rollout.is_lost:  # as with an endpoint, going on would count an outage as a wrong answer
                raise RunError("The environment lost an episode. Check it, then go on with --resume.")
            if rollout.episode and each.group.problem.reference.answer == SOLVED:
                branch = replace(branch, state="finished", answer=SOLVED if rollout.episode.is_solved else UNSOLVED)
            elif not rollout.truncated:
                branch = _finished(branch, each.group)
            sampled.append((branch, rollout.sampled_tokens))
        return sampled

    def step(self, expansions: Sequence[Expansion]) -> list[Sampled]:
        sampling, steps = self.chains.sampling, self.chains.steps
        most = min(steps.max_tokens, sampling.max_tokens)
        requests = []
        for each in expansions:
            allowed = min(most, each.max_tokens, sampling.max_tokens - len(each.parent.ids))
            requests.append(Request((*each.group.prompt_ids, *each.parent.ids), each.seed, spent=most - allowed))
        stop_texts = () if steps.looks_ahead else (steps.separator,)
        stepwise = replace(sampling, max_tokens=most, stop=lambda ids: bool(self._step_end(ids)), stop_texts=stop_texts)
        added = self.backend.extend(requests, stepwise)
        return [(self._child(each, new), len(new.ids)) for each, new in zip(expansions, added, strict=True)]

    def _step_end(self, ids: Sequence[int]) -> int | None:
        """In characters. As in training, a step that is too short or has no words runs on into the next."""
        steps, text = self.chains.steps, self._decode(ids)
        too_short, ends = len(self._decode(ids[: steps.min_tokens - 1])), steps.ends(text, finished=False)
        return next((end for end in ends if end > too_short and has_words(text[:end])), None)

    def _child(self, expansion: Expansion, added: Continuation) -> Branch:
        parent, new = expansion.parent, added.without_end
        if added.finish == "stop" and self.chains.steps.looks_ahead:
            new = self._before_next_step(new)
        ids = (*parent.ids, *new)
        opening = THINK_OPEN * self.chains.prompter.opens_thought(expansion.group.prompt_ids)
        branch = Branch(parent.steps, "open", opening + self._decode(ids), ids=ids)
        if added.finish == "length" and len(new) < self.chains.steps.max_tokens:
            return replace(branch, state="cut")
        branch = replace(branch, steps=self._steps_with(parent, new))
        if added.finish == "end":
            return _finished(branch, expansion.group)
        return replace(branch, state="cut") if len(ids) >= self.chains.sampling.max_tokens else branch

    def _steps_with(self, parent: Branch, new: list[int]) -> tuple[ScoredStep, ...]:
        """A sentence is known to introduce a formula only once that has come. The two are then scored as one step."""
        text, is_built_in = self._decode(new), not self.chains.steps.has_own_splitter
        is_introduced = is_built_in and parent.steps and introduces(parent.texts[-1], text)
        if parent.steps and text.strip() and (is_introduced or not has_words(text)):
            before = self._decode(parent.ids)
            joined = parent.texts[-1] + before[len(before.rstrip()) :] + text.rstrip()
            return (*parent.steps[:-1], ScoredStep(joined))
        return (*parent.steps, ScoredStep(text.strip())) if has_words(text) else parent.steps

    def _before_next_step(self, ids: list[int]) -> list[int]:
        """Such a step is known to have ended only once the next has begun."""
        pieces = token_texts(ids, self.chains.prompter.tokenizer)
        end = self._step_end(ids) or sum(map(len, pieces))
        return ids[: 1 + sum(length < end for length in accumulate(map(len, pieces)))]

    def _decode(self, ids: Sequence[int]) -> str:
        return self.chains.prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class _DeadlineBackend:
    """A backend that cuts its continuations off at a deadline."""

    backend: Backend
    deadline: float

    def extend(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation]:
        def stop(ids: Sequence[int]) -> bool:
            return perf_counter() >= self.deadline or sampling.finish_after(ids) == "stop"

        return [
            replace(added, finish=sampling.finish_after(added.ids)) if added.ids else added
            for added in self.backend.extend(requests, replace(sampling, stop=stop))
        ]


def _finished(branch: Branch, group: Group) -> Branch:
    return replace(branch, state="finished", answer=final_answer(branch.response, group.problem.query.options))
