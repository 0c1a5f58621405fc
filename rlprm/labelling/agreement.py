"""Labels that cost no sampling and no judge: a step is right if a right solution reaches the same values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from itertools import chain, product

from more_itertools import map_reduce

from rlprm.arithmetic import CONSTANT, decimal_places, numbers_in, rounds_to, to_decimal
from rlprm.labelling import Solution, up_to_first_error
from rlprm.tools.calculator import equations
from rlprm.types import LabelledTrace, Query

_SCALES = (0, 2, -2)  # a share may be written as a percentage


def derivation_labels(solutions: Sequence[Solution]) -> list[LabelledTrace]:
    """The right solutions of a problem are its gold derivation, and those of `solutions` that reach the gold answer."""
    siblings = map_reduce((each for each in solutions if each.correct), lambda each: each.problem.query)
    return [_labelled(each, siblings.get(each.problem.query, [])) for each in solutions]


def _labelled(solution: Solution, siblings: Sequence[Solution]) -> LabelledTrace:
    if solution.correct:
        return solution.labelled([True] * len(solution.steps))
    query, gold = solution.problem.query, solution.problem.reference.steps
    if not (right := [steps for steps in (gold, *(each.steps for each in siblings)) if steps]):
        return replace(solution.dropped("the problem has no gold steps, and is never solved"), outcome=False)
    known = set().union(*(value for steps in right for values in _derived(query, steps) for value in values))
    labels = [
        all(_is_among(value, known) for value in values) if values else step in chain(*right) or None
        for step, values in zip(solution.steps, _derived(query, solution.steps), strict=True)
    ]
    return solution.labelled(up_to_first_error([*labels[:-1], False]))  # at the latest, the answer is wrong


def _derived(query: Query, steps: Sequence[str]) -> Iterator[list[set[Decimal]]]:
    """For each step, the readings of each of its results. Without equations, those are its new numbers, of any sign."""
    seen = set(numbers_in(f"{query.asked} {query.context}"))
    for step in steps:
        new = [n for n in numbers_in(step.replace("%", "")) if n not in seen and not CONSTANT.fullmatch(str(n))]
        yield [{to_decimal(result)} for _, result in equations(step)] or [{number, -number} for number in new]
        seen.update(numbers_in(step))


def _is_among(readings: set[Decimal], known: set[Decimal]) -> bool:
    """Either of two values may be the other, rounded to three digits or more."""
    scaled = [value.scaleb(scale) for value in readings for scale in _SCALES]
    pairs = (sorted(pair, key=decimal_places) for pair in product(scaled, known))
    return any(short == long or (len(short.as_tuple().digits) > 2 and rounds_to(long, short)) for short, long in pairs)
