"""The ways to search, each written for one question."""

from collections.abc import Collection
from dataclasses import replace
from itertools import cycle, islice

from rlprm.search.branches import Branch, SearchResult
from rlprm.search.inquiry import Inquiry, Plan
from rlprm.search.settings import Method, SearchSettings
from rlprm.search.voting import best, majority, merit, weighted_vote

_NEVER_RISING = ("product", "min")


def sample(inquiry: Inquiry, settings: SearchSettings, methods: Collection[Method]) -> Plan[list[SearchResult]]:
    """A result for each method, from the same samples. A majority does not pay for the scoring."""
    branches = yield from inquiry.chains(settings.n, scored=bool(inquiry.budget.seconds) and "majority" not in methods)
    results = {"majority": inquiry.result(majority(branches), branches)}
    if set(methods) - {"majority"}:
        branches = yield from inquiry.score(branches)
        results["best_of_n"] = inquiry.result(best(branches, settings.total), branches)
        results["weighted_vote"] = inquiry.result(weighted_vote(branches, settings.total), branches)
    return [results[method] for method in methods]


def beam(inquiry: Inquiry, settings: SearchSettings) -> Plan[list[SearchResult]]:
    """`n` candidates for each step, shared among the open branches. Finished ones stay in the beam as they are."""
    rule, scouted = settings.beam_total, (yield from _scout(inquiry))
    kept, dropped = [Branch()], list[Branch]()
    for depth in range(settings.max_steps):
        growing = [branch for branch in kept if branch.state == "open"]
        is_settled = rule in _NEVER_RISING and kept[0].answer is not None
        if not growing or is_settled or inquiry.is_spent:
            break
        steps_left = max(len(scouted[0].steps) - depth, 2) if scouted else 1
        children = yield from inquiry.next_steps(list(islice(cycle(growing), settings.n)), share=1 / steps_left)
        pool = dict.fromkeys([*(branch for branch in kept if branch.state != "open"), *children])
        ranked = sorted(pool, key=lambda b: (b.state == "open" or b.answer is not None, merit(b, rule)), reverse=True)
        kept, dropped = ranked[: settings.beam_width] or kept, dropped + ranked[settings.beam_width :]
    answered = [branch for branch in (*kept, *dropped, *scouted) if branch.answer is not None]
    return [inquiry.result(best(answered or kept, rule), dict.fromkeys([*dropped, *kept, *scouted]))]


def reject(inquiry: Inquiry, settings: SearchSettings) -> Plan[list[SearchResult]]:
    """StepWiser's reset: a step that scores under `accept` is sampled again. If all `n` attempts do, the best stays."""
    scouted = yield from _scout(inquiry)
    branch, dropped = yield from _descend(inquiry, settings)
    chosen = branch if branch.answer is not None else best([branch, *scouted], "min")
    return [inquiry.result(chosen, dict.fromkeys([*dropped, branch, *scouted]))]


def _descend(inquiry: Inquiry, settings: SearchSettings) -> Plan[tuple[Branch, list[Branch]]]:
    branch, dropped = Branch(), list[Branch]()
    for _ in range(settings.max_steps):
        if branch.state != "open" or inquiry.is_spent:
            break
        attempts: list[Branch] = []
        while len(attempts) < settings.n and not inquiry.is_spent and not any(_passes(a, settings) for a in attempts):
            attempts += yield from inquiry.next_steps([branch])
        branch = max(attempts, key=lambda attempt: (_passes(attempt, settings), _last(attempt)), default=branch)
        dropped += [attempt for attempt in attempts if attempt != branch]
    return branch, dropped


def _scout(inquiry: Inquiry) -> Plan[list[Branch]]:
    """Under a budget, one unguided answer comes first. It is there to fall back on, and shows how deep answers go."""
    has_budget = inquiry.budget.tokens or inquiry.budget.seconds
    return inquiry.chains(1 if has_budget else 0, scored=True)


def _passes(attempt: Branch, settings: SearchSettings) -> bool:
    """A step that could not be scored is not held against it. Ending without an answer is."""
    is_viable = attempt.state == "open" or attempt.answer is not None
    return is_viable and all(step.score is None or step.score >= settings.accept for step in attempt.steps[-1:])


def _last(attempt: Branch) -> float:
    return merit(replace(attempt, steps=attempt.steps[-1:]), "last")
