"""Gold solutions for a policy with tools: the calls that a derivation makes, and a derivation as one expression."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import combinations, permutations

from rlprm.arithmetic import INTEGER, decimal_places, numbers_in, rounds_to
from rlprm.files.numbers import YEAR
from rlprm.tasks.answers import CheckerSettings, grade
from rlprm.tasks.answers.spans import holds_span
from rlprm.tools.calculator import DECIMALS, calculator, equations, is_calculation
from rlprm.types import Call, GoldCall, Problem, Reference

_OPERATION = re.compile(r"(-?[\d.]+) ([-+*/^>]) (-?[\d.]+)")
_PRECEDENCE = {">": 0, "+": 1, "-": 1, "*": 2, "/": 2, "^": 3}
_ATOM = 4
_UNIT = re.compile(r"\D*$")
_FIGURE = re.compile(rf"(?<![\w.,])-?{INTEGER}(?:\.\d+)?(?!\w)")
_MOST_FIGURES = 6  # with more, some expression would too often reach the answer by chance
_RELATIVE_TOLERANCE = Decimal("1e-4")


def gold_calls(reference: Reference) -> list[GoldCall]:
    """The calls that the data lists, or else one for each step that ends in true arithmetic."""
    return list(reference.calls or _calculations(reference))


def calls_among_words(steps: Sequence[str]) -> Iterator[GoldCall]:
    """One for each true calculation, wherever it stands in a model's prose."""
    for index, step in enumerate(steps):
        for expression, written in equations(step):
            found = _calculations(Reference("", (f"{expression} = {written}",)))
            yield from (replace(call, step=index) for call in found)


def yields(call: Call, gold: GoldCall) -> bool:
    """Whether a call came to a gold call's value, or its output holds that call's text."""
    if call.tool != gold.tool or call.failure:
        return False
    found, expected = as_number(call.output), as_number(gold.result)
    if found is None or expected is None:
        return holds_span(call.output, gold.result)
    return abs(found - expected) <= _RELATIVE_TOLERANCE * abs(expected)


def _calculations(reference: Reference) -> Iterator[GoldCall]:
    for index, step in enumerate(reference.steps):
        *before, written = (part.strip() for part in step.split("="))
        if before and is_calculation(before[-1]):
            with suppress(ValueError):
                if _is_written_as(result := calculator(before[-1]), written):
                    yield GoldCall("calculator", before[-1], result, index)


def _is_written_as(result: str, written: str) -> bool:
    exact, shown = as_number(result), as_number(written)
    if exact is None or shown is None:
        return result == written
    decimals = min(decimal_places(shown), DECIMALS)
    return rounds_to(exact, shown, decimals, slack=Decimal("0.01").scaleb(-decimals))  # It is rounded already.


def as_number(text: str) -> Decimal | None:
    return Decimal(text) if re.fullmatch(r"-?(?:\d+\.?\d*|\.\d+)", text.strip(), re.ASCII) else None


def in_one_expression(problem: Problem, checker: CheckerSettings) -> Problem:
    """The problem is unchanged unless its steps are bare arithmetic that comes to its answer."""
    if (expression := join_operations(problem.reference.steps)) is None:
        return problem
    solved = _solved_by(expression, problem, checker)
    if solved and expression in _candidates(problem):
        return solved
    # Annotators write one calculation in several ways, and a few examples teach it best in one.
    usual = find_solution(problem, checker)
    if usual and _operands(usual.reference.steps[0].partition("=")[0]) == _operands(expression):
        return usual
    return solved or problem


def join_operations(steps: Sequence[str]) -> str | None:
    """From "640 - 500 = 140" and "140 / 500 = 0.28" to "(640 - 500) / 500"."""
    unused: dict[str, tuple[str, int]] = {}  # a result, to its expression and that one's precedence

    def operand(number: str, least: int) -> str:
        text, precedence = unused.pop(number, (number, _ATOM))
        return text if precedence >= least else f"({text})"

    expression = None
    for step in steps:
        calculation, _, result = (part.strip() for part in step.partition("="))
        if operation := _OPERATION.fullmatch(calculation):
            left, symbol, right = operation.groups()
            own = _PRECEDENCE[symbol]
            expression = f"{operand(left, own + (symbol == '^'))} {symbol} {operand(right, own + 1)}"
            unused[result] = expression, own
        elif is_calculation(calculation) and len(steps) == 1:
            expression = calculation
        else:
            return None
    return expression


def find_solution(problem: Problem, checker: CheckerSettings) -> Problem | None:
    """The problem with a step, if exactly one usual calculation on its context's first figures gives its answer."""
    if not numbers_in(str(problem.reference.answer)):
        return None
    found = [solved for each in _candidates(problem) if (solved := _solved_by(each, problem, checker))]
    return found[0] if len(found) == 1 else None


def _operands(expression: str) -> set[Decimal]:
    return set(numbers_in(expression)) - {1, 2, 3, 100}


def _candidates(problem: Problem) -> Iterator[str]:
    figures = [figure for figure in _FIGURE.findall(problem.query.context) if not YEAR.fullmatch(figure)]
    figures = list(dict.fromkeys(figure.replace(",", "") for figure in figures))[:_MOST_FIGURES]
    is_percentage = str(problem.reference.answer).endswith("%")
    yield from figures
    for terms in (*combinations(figures, 2), *combinations(figures, 3)):
        yield (total := " + ".join(terms))
        yield f"({total}) / {len(terms)}"
    for a, b in permutations(figures, 2):
        yield f"{a} - {b}"
        yield f"{a} / {b}" + " * 100" * is_percentage
        yield f"({a} - {b}) / {b}" + " * 100" * is_percentage


def _solved_by(expression: str, problem: Problem, checker: CheckerSettings) -> Problem | None:
    """The problem with this as its one step, if the result is a right answer.

    The answer copies the result: a small policy cannot round, and would guess a unit that the checker does not need.
    """
    golds = (problem.reference.answer, *problem.reference.aliases)
    check = partial(grade, settings=checker, question=problem.query.question)
    with suppress(ValueError):
        result, unit = calculator(expression), "".join(_UNIT.findall(str(golds[0])))
        step = f"{expression} = {result}" if is_calculation(expression) else f"The report gives {result}."
        for answer in dict.fromkeys([result + unit, result] if unit == "%" else [result, result + unit]):
            if any(check(f"Answer: {answer}", gold).correct for gold in golds):
                return replace(problem, reference=Reference(answer, (step,)))
    return None
