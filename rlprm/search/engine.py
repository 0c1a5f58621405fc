"""Running a method for many questions at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from time import perf_counter
from typing import Any

from more_itertools import sliced

from rlprm.errors import UserError
from rlprm.rollout.backend import Backend, Continuation, Request, Sampling
from rlprm.rollout.chains import Chains, FrozenPolicy, Start
from rlprm.rollout.remote import EndpointBackend
from rlprm.rollout.steps import THINK_OPEN, token_texts
from rlprm.scorers.agent import Agent
from rlprm.scorers.base import StepScorer, last_step_scorer
from rlprm.search import methods as plans
from rlprm.search.base import STEPWISE, UNSCORED, Branch, Budget, Method, ScoredStep, SearchResult, SearchSettings
from rlprm.search.methods import Draw, Inquiry, Need, Plan
from rlprm.tasks.answers import final_answer
from rlprm.tasks.layout import has_words, introduces
from rlprm.types import Problem

_ON_THE_SAME_SAMPLES: tuple[Method, ...] = ("majority", "best_of_n", "weighted_vote")

Family = tuple[Method, ...]
"""Methods that run together."""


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
            inquiries = [Inquiry(group, settings.budget, self.seed, longest) for group in groups]
            yield from _run({each: plan(each) for each in inquiries}, _services(policy, scorer, inquiries[0]))


Services = dict[Need, Callable[[list[Any]], Sequence[Any]]]


def _services(policy: FrozenPolicy, scorer: StepScorer | None, first: Inquiry) -> Services:
    """For one batch. The policy's and the scorer's caches last as long as it does."""
    if hasattr(policy.backend, "forget"):
        policy.backend.forget()
    is_cut_off = first.budget.seconds and not isinstance(policy.backend, EndpointBackend)  # a reply comes whole
    grower = Grower(Until(policy.backend, first.deadline) if is_cut_off else policy.backend, policy.chains)
    services: Services = {"chains": grower.whole, "steps": grower.step}
    return (
        services | {"whole_verdicts": scorer.score, "last_verdicts": last_step_scorer(scorer)} if scorer else services
    )


def _run(running: dict[Inquiry, Plan[list[SearchResult]]], services: Services) -> list[list[SearchResult]]:
    results: dict[Inquiry, list[SearchResult]] = {}
    replies: dict[Inquiry, Any] = dict.fromkeys(running)
    while replies:
        asked: dict[Need, dict[Inquiry, list[Any]]] = {}
        for inquiry, reply in replies.items():
            try:
                need, items = running[inquiry].send(reply)
                asked.setdefault(need, {})[inquiry] = items
            except StopIteration as end:
                results[inquiry] = end.value
        replies = {}
        for need, askers in asked.items():
            start, batch = perf_counter(), [item for items in askers.values() for item in items]
            served = iter(services[need](batch))
            seconds = perf_counter() - start
            for inquiry, items in askers.items():
                replies[inquiry] = list(islice(served, len(items)))
                inquiry.cost.seconds += seconds * len(items) / len(batch)
    return [results[inquiry] for inquiry in running]


Grown = tuple[Branch, int]
"""With the number of tokens that were sampled for it."""


@dataclass(frozen=True)
class Grower:
    backend: Backend
    chains: Chains

    def whole(self, draws: Sequence[Draw]) -> list[Grown]:
        most = self.chains.sampling.max_tokens
        starts = [Start(draw.group, draw.seed, withheld=most - int(min(draw.limit, most))) for draw in draws]
        grown = []
        for draw, rollout in zip(draws, self.chains.complete(self.backend, starts), strict=True):
            branch = Branch(tuple(map(ScoredStep, rollout.step_texts)), "cut", rollout.response)
            grown.append((branch if rollout.truncated else _finished(branch, draw), rollout.sampled_tokens))
        return grown

    def step(self, draws: Sequence[Draw]) -> list[Grown]:
        sampling, steps = self.chains.sampling, self.chains.steps
        most = min(steps.max_tokens, sampling.max_tokens)
        requests = [
            Request(
                (*draw.group.prompt_ids, *draw.parent.ids),
                draw.seed,
                spent=most - int(min(most, draw.limit, sampling.max_tokens - len(draw.parent.ids))),
            )
            for draw in draws
        ]
        stop_texts = () if steps.looks_ahead else (steps.separator,)
        stepwise = replace(sampling, max_tokens=most, stop=self._ends_step, stop_texts=stop_texts)
        added = self.backend.extend(requests, stepwise)
        return [(self._child(draw, new), len(new.ids)) for draw, new in zip(draws, added, strict=True)]

    def _ends_step(self, ids: Sequence[int]) -> bool:
        return self._end_of_step(ids) is not None

    def _end_of_step(self, ids: Sequence[int]) -> int | None:
        """In characters. As in training, a step that is too short runs on into the next."""
        steps = self.chains.steps
        return steps.end_of_first(self._decode(ids), beyond=len(self._decode(ids[: steps.min_tokens - 1])))

    def _child(self, draw: Draw, added: Continuation) -> Branch:
        parent, new = draw.parent, added.ids[:-1] if added.finish == "end" else added.ids
        if added.finish == "stop" and self.chains.steps.looks_ahead:
            new = self._before_next_step(new)
        ids = (*parent.ids, *new)
        opening = THINK_OPEN * self.chains.prompter.opens_thought(draw.group.prompt_ids)
        branch = Branch(parent.steps, "open", opening + self._decode(ids), ids=ids)
        if added.finish == "length" and len(new) < self.chains.steps.max_tokens:
            return replace(branch, state="cut")
        branch = replace(branch, steps=self._steps_with(parent, new))
        if added.finish == "end":
            return _finished(branch, draw)
        return replace(branch, state="cut") if len(ids) >= self.chains.sampling.max_tokens else branch

    def _steps_with(self, parent: Branch, new: list[int]) -> tuple[ScoredStep, ...]:
        """A sentence is known to introduce a formula only once that has come. The two are then scored as one step."""
        text = self._decode(new)
        if parent.steps and text.strip() and (not has_words(text) or introduces(parent.texts[-1], text)):
            before = self._decode(parent.ids)
            joined = parent.texts[-1] + before[len(before.rstrip()) :] + text.rstrip()
            return (*parent.steps[:-1], ScoredStep(joined))
        return (*parent.steps, ScoredStep(text.strip())) if has_words(text) else parent.steps

    def _before_next_step(self, ids: list[int]) -> list[int]:
        """Such a step is known to have ended only once the next has begun."""
        pieces = token_texts(ids, self.chains.prompter.tokenizer)
        end = self._end_of_step(ids) or sum(map(len, pieces))
        return ids[: 1 + sum(length < end for length in accumulate(map(len, pieces)))]

    def _decode(self, ids: Sequence[int]) -> str:
        return self.chains.prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


@dataclass(frozen=True)
class Until:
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


def _finished(branch: Branch, draw: Draw) -> Branch:
    return replace(branch, state="finished", answer=final_answer(branch.response, draw.group.problem.query.options))
