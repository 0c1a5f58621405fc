"""Rewards for tool calls: against a gold derivation's, or by whether they served the rollout's own answer."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from rlprm.errors import UserError
from rlprm.knowledge.retrieval import tokenize
from rlprm.rewards.base import CallReward
from rlprm.tasks.answers import extract_answer
from rlprm.tasks.answers.spans import holds_span
from rlprm.tools.calculator import as_number, is_calculation, numbers_in
from rlprm.tools.gold import gold_calls
from rlprm.types import Call, GoldCall, Group, Problem, Rollout

_RELATIVE_TOLERANCE = Decimal("1e-4")


class ReferenceCallReward(CallReward):
    """1 for a call that comes to the result of a gold call, each of which counts once.

    A calculation that feeds such a call counts too, up to the number of gold calls, so other routes are not punished.
    """

    def __init__(self, credit: Any = "toolpo") -> None:
        self.name, self.credit = "reference_calls", credit

    def check(self, problems: Sequence[Problem]) -> None:
        if not any(gold_calls(problem.reference) for problem in problems):
            raise UserError(
                f"The reward '{self.name}' needs gold calls, and no problem has any. Give the data `gold_calls` or "
                "`steps` with arithmetic, or use the preset useful_calls, which needs none."
            )

    def score(self, groups: Sequence[Group]) -> list[list[float] | None]:
        return [
            _against_gold(rollout.calls, gold) if (gold := gold_calls(group.problem.reference)) else None
            for group in groups
            for rollout in group.rollouts
        ]


class UsefulCallReward(CallReward):
    """1 for a call that ran and whose output fed the answer, right or wrong, or fed a call that did. Reads no gold."""

    def __init__(self, credit: Any = "toolpo") -> None:
        self.name, self.credit = "useful_calls", credit

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        return [_by_use(rollout, group.problem.query.question) for group in groups for rollout in group.rollouts]


def _against_gold(calls: Sequence[Call], gold: Sequence[GoldCall]) -> list[float]:
    candidates = _candidates(calls)
    matched: list[int] = []
    for expected in gold:
        matches = (index for index, call in candidates.items() if index not in matched and _yields(call, expected))
        if (first := next(matches, None)) is not None:
            matched.append(first)
    calculations = {index: call for index, call in candidates.items() if as_number(call.output) is not None}
    good = _with_sources(matched, calls, calculations, question="")[: len(gold)]
    return [float(index in good) for index in range(len(calls))]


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
        return any(_rounds_to(number, item) for number in numbers_in(call.output))

    return next((index for index, call in calls.items() if supplies(call)), None)


def _gives(call: Call, answer: str) -> bool:
    if (result := as_number(call.output)) is None:
        return holds_span(call.output, answer)
    return any(_rounds_to(abs(result), number) for number in numbers_in(answer))


def _yields(call: Call, expected: GoldCall) -> bool:
    if call.tool != expected.tool:
        return False
    found, gold = as_number(call.output), as_number(expected.result)
    if found is None or gold is None:
        return holds_span(call.output, expected.result)
    return abs(found - gold) <= _RELATIVE_TOLERANCE * abs(gold)


def _rounds_to(exact: Decimal, written: Decimal) -> bool:
    """Copied, or rounded to the digits shown with no more than 1% lost."""
    last_digit = Decimal(1).scaleb(int(written.as_tuple().exponent))
    return abs(exact - written) <= min(last_digit / 2, exact / 100)
