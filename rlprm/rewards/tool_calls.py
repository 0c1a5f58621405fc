"""Rewards for tool calls: against a gold derivation's, or by whether they served the rollout's own answer."""

from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from itertools import chain, islice, repeat
from typing import Any

from rlprm.arithmetic import numbers_in, rounds_to
from rlprm.errors import UserError
from rlprm.knowledge.retrieval import tokenize
from rlprm.rewards.base import CallReward
from rlprm.tasks.answers import extract_answer
from rlprm.tasks.answers.spans import holds_span
from rlprm.tools.calculator import is_calculation
from rlprm.tools.gold import as_number, gold_calls, yields
from rlprm.types import Call, GoldCall, Group, Problem, Rollout


class ReferenceCallReward(CallReward):
    """1 for each gold call whose result the rollout reaches, on the call that reaches it.

    Reaching a result by another route also earns the gold calls that led to it, for the calls along that route.
    """

    def __init__(self, credit: Any = "toolpo") -> None:
        self.name, self.credit = "reference_calls", credit

    def check_tools(self, problems: Sequence[Problem], tools: Collection[str]) -> None:
        if not any(call.tool in tools for problem in problems for call in gold_calls(problem.reference)):
            raise UserError(
                f"The reward '{self.name}' needs gold calls of {' or '.join(sorted(tools))}, and no problem has any. "
                "Give the data `gold_calls`, or `steps` with arithmetic for the calculator; or use the preset "
                "useful_calls, which needs none."
            )

    def score(self, groups: Sequence[Group]) -> list[list[float] | None]:
        return [
            _against_gold(rollout.calls, gold) if (gold := gold_calls(group.problem.reference)) else None
            for group in groups
            for rollout in group.rollouts
        ]


class UsefulCallReward(CallReward):
    """1 for a call that ran and whose output fed the answer, right or wrong, or fed a call that did. Reads no gold."""

    def __init__(self, credit: Any = "per_call") -> None:
        self.name, self.credit = "useful_calls", credit

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [_by_use(rollout, group.problem.query.question) for group in groups for rollout in group.rollouts]


def _against_gold(calls: Sequence[Call], gold: Sequence[GoldCall]) -> list[float]:
    candidates = _candidates(calls)
    matches: dict[int, int] = {}  # gold call to call
    for number, expected in enumerate(gold):
        found = (
            index for index, call in candidates.items() if index not in matches.values() and yields(call, expected)
        )
        if (first := next(found, None)) is not None:
            matches[number] = first

    scores = [float(index in matches.values()) for index in range(len(calls))]
    calculations = {index: call for index, call in candidates.items() if as_number(call.output) is not None}
    gold_work = [Call(call.tool, {"": call.argument}, call.result) for call in gold]
    gold_calculations = {number: call for number, call in enumerate(gold_work) if as_number(call.output) is not None}
    covered = set(matches)
    for number, index in matches.items():
        bypassed = set(_with_sources([number], gold_work, gold_calculations, question="")) - covered
        covered |= bypassed
        route = [source for source in _with_sources([index], calls, calculations, question="") if not scores[source]]
        for earner in islice(chain(route, repeat(index)), len(bypassed)):
            scores[earner] += 1
    return scores


def _by_use(rollout: Rollout, question: str) -> list[float]:
    calls, answer = rollout.calls, None if rollout.truncated else extract_answer(rollout.response)
    candidates = _candidates(calls)
    sources = [index for index, call in candidates.items() if answer and _gives(call, answer)]
    good = _with_sources(sources[:1], calls, candidates, question)
    return [float(index in good) for index in range(len(calls))]


def _candidates(calls: Sequence[Call]) -> dict[int, Call]:
    """By index, the calls that can earn: they ran, did some work, and repeat no earlier call or text."""
    seen: set[Any] = set()
    candidates = {}
    for index, call in enumerate(calls):
        marks: set[Any] = {(call.tool, "".join(call.argument_text.casefold().split()))}
        if as_number(call.output) is None:  # two calculations may well have the same result
            marks.add(call.output)
        idle = call.tool == "calculator" and not is_calculation(call.argument_text)
        if call.failure is None and not idle and seen.isdisjoint(marks):
            candidates[index] = call
        seen |= marks if call.failure is None else set()
    return candidates


def _with_sources(good: list[int], calls: Sequence[Call], candidates: dict[int, Call], question: str) -> list[int]:
    """Those calls, then the ones they draw on. Only the first to supply a thing counts, so detours earn nothing."""
    good = list(good)
    for user in good:  # grows as it is read
        earlier = {index: call for index, call in candidates.items() if index < user}
        sources = (_first_source(item, earlier) for item in _inputs(calls[user], question))
        good += dict.fromkeys(source for source in sources if source is not None and source not in good)
    return good


def _inputs(call: Call, question: str) -> Iterable[Decimal | str]:
    """The figures in a call's arguments, and the words that it cannot have taken from the question."""
    known = set(tokenize(question))
    words = [word for word in tokenize(call.argument_text) if word.isalpha() and word not in known]
    return [*numbers_in(call.argument_text), *words]


def _first_source(item: Decimal | str, calls: dict[int, Call]) -> int | None:
    def supplies(call: Call) -> bool:
        if isinstance(item, str):
            return item in tokenize(call.output)
        return any(_is_copied(number, item) for number in numbers_in(call.output))

    return next((index for index, call in calls.items() if supplies(call)), None)


def _gives(call: Call, answer: str) -> bool:
    if (result := as_number(call.output)) is None:
        return holds_span(call.output, answer)
    return any(_is_copied(abs(result), number) for number in numbers_in(answer))


def _is_copied(exact: Decimal, written: Decimal) -> bool:
    """Exactly, or rounded to the digits shown with no more than 1% lost."""
    return rounds_to(exact, written) and abs(exact - written) <= exact / 100
