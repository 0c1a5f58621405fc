"""Running a method for many questions at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from more_itertools import sliced

from rlprm.errors import UserError
from rlprm.rollout.chains import FrozenPolicy
from rlprm.rollout.endpoint import EndpointBackend
from rlprm.scorers import StepScorer
from rlprm.scorers.agent import Agent
from rlprm.scorers.following import follow
from rlprm.search import methods as plans
from rlprm.search.branches import SearchResult
from rlprm.search.growing import Grower, Until
from rlprm.search.inquiry import Inquiry, Need, Plan
from rlprm.search.settings import STEPWISE, UNSCORED, Budget, Method, SearchSettings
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
    return services | {"whole_verdicts": scorer.score, "last_verdicts": follow(scorer)} if scorer else services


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
