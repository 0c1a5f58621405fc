"""Choosing a table's rows and filling in their figures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache
from itertools import product
from random import Random

from rlprm.arithmetic import operate
from rlprm.tasks.finance.case import Formula, Scale

_TRIES_PER_ANSWER = 200
_DIGITS = tuple(map(Decimal, range(1, 10)))
_MOST_DIGIT_STEPS = 3
_YEARLY_GROWTH = (0.97, 1.16)
_YEARLY_DRIFT = 0.25
"""How much of a row's share of its parent is drawn afresh each year."""


def choose_rows(formula: Formula, distractors: int, shuffle: bool, rng: Random) -> list[str]:
    """The rows that a formula needs, then those most easily taken for them, then others from the same sector."""
    items = formula.catalogue.items
    needed = list(dict.fromkeys(operand.name for operand in formula.inputs))
    confusers = [confuser for name in needed for confuser in items[name].confusers]
    sector = [name for name, item in items.items() if item.sector == items[needed[0]].sector]
    rng.shuffle(confusers)
    candidates = dict.fromkeys([*needed, *confusers])
    if len(candidates) < len(needed) + distractors:
        candidates |= dict.fromkeys(rng.sample(sector, len(sector)))
    rows = list(candidates)[: len(needed) + distractors]
    return rng.sample(rows, len(rows)) if shuffle else sorted(rows, key=sector.index)


def small_figures(
    formula: Formula, rows: Sequence[str], columns: int, asked_column: int, digits: bool, rng: Random
) -> dict[str, list[int]]:
    """Round figures for which every step is exact. A needed figure occurs once in its row and once in its column.

    With `digits`, amounts run from 1 to 9.
    """
    items = formula.catalogue.items
    inputs = _easy_inputs(formula, digits, rng)
    needed = {(name, asked_column - lag): int(value) for (name, lag), value in inputs.items()}

    def fill(row: str, column: int) -> int:
        if (row, column) in needed:
            return needed[row, column]
        taken = {value for (name, position), value in needed.items() if name == row or position == column}
        while (value := int(rng.choice(_DIGITS if digits else items[row].scale))) in taken:
            pass
        return value

    return {row: [fill(row, column) for column in range(columns)] for row in rows}


def realistic_figures(formula: Formula, rows: Sequence[str], columns: int, rng: Random) -> dict[str, list[int]]:
    """Figures of three to six digits, each row a steady share of the total that it belongs to."""
    items = formula.catalogue.items

    @cache
    def series(name: str) -> list[float]:
        item = items[name]
        usual = rng.uniform(*item.size)
        if item.share_of:
            shares = [usual + _YEARLY_DRIFT * (rng.uniform(*item.size) - usual) for _ in range(columns)]
            return [total * share for total, share in zip(series(item.share_of), shares, strict=True)]
        figures = [usual]
        while len(figures) < columns:
            figures.append(figures[-1] * rng.uniform(*_YEARLY_GROWTH))
        return figures

    return {row: [round(figure) for figure in series(row)] for row in rows}


def suits_digits(formula: Formula) -> bool:
    """Whether a formula has exact problems whose figures are all single digits."""
    is_short = len(formula.steps) <= _MOST_DIGIT_STEPS
    has_only_amounts = all(_scale(formula, operand.scale, digits=True) == _DIGITS for operand in formula.inputs)
    return is_short and has_only_amounts and len(_reachable_answers(formula, digits=True)) > 1


def _scale(formula: Formula, scale: Scale, digits: bool) -> Scale:
    return _DIGITS if digits and scale == formula.catalogue.amounts else scale


def _easy_inputs(formula: Formula, digits: bool, rng: Random) -> dict[tuple[str, int], Decimal]:
    """The needed figures by (item, lag). The answer is drawn first, so that no answer is much likelier than another."""
    answers = _reachable_answers(formula, digits)
    if not answers:
        raise ValueError(f"No small figures give '{formula.id}' an answer on its scale; widen its scales.")
    while True:
        if inputs := _inputs_for(formula, rng.choice(answers), digits, rng):
            return inputs


@cache
def _reachable_answers(formula: Formula, digits: bool) -> Scale:
    answers = _scale(formula, formula.scale, digits)
    return tuple(answer for answer in answers if _inputs_for(formula, answer, digits, Random(0)))


def _inputs_for(formula: Formula, answer: Decimal, digits: bool, rng: Random) -> dict[tuple[str, int], Decimal] | None:
    """Works back from the answer, splitting each result into two operands; None if that keeps failing."""
    for _ in range(_TRIES_PER_ANSWER):
        values = {(formula.name, 0): answer}
        for step in reversed(formula.steps):
            left, right = (step.left.name, step.left.lag), (step.right.name, step.right.lag)
            lefts, rights = (_scale(formula, operand.scale, digits) for operand in step.operands)
            pairs = _operand_pairs(lefts, step.symbol, rights).get(values[step.name, 0], [])
            if left in values or right in values:
                pairs = [(a, b) for a, b in pairs if values.get(left, a) == a and values.get(right, b) == b]
            if not pairs:
                break
            values[left], values[right] = rng.choice(pairs)
        else:
            inputs = {(operand.name, operand.lag): values[operand.name, operand.lag] for operand in formula.inputs}
            if len(set(inputs.values())) == len(inputs):
                return inputs
    return None


@cache
def _operand_pairs(left: Scale, symbol: str, right: Scale) -> Mapping[Decimal, list[tuple[Decimal, Decimal]]]:
    """For each exact result, the operands that give it."""
    pairs = defaultdict(list)
    for a, b in product(left, right):
        pairs[operate(a, symbol, b)].append((a, b))
    return dict(pairs)
