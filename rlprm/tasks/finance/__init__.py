"""Generated table problems with an exact answer key for every step: in finance, and likewise medicine and maths."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cache
from hashlib import sha256
from itertools import product
from random import Random
from typing import ClassVar, Literal, Self, get_args

from more_itertools import map_reduce
from pydantic import Field, model_validator

from rlprm.arithmetic import format_number, operate
from rlprm.errors import UserError, suggest
from rlprm.settings import Settings
from rlprm.tasks.finance.case import Case, Formula, Scale, load_catalogue
from rlprm.tasks.finance.checker import check_steps as check_steps
from rlprm.types import Problem, Query, Reference, Split

SPLITS: tuple[Split, ...] = get_args(Split)
_LATEST_YEARS = range(2019, 2025)
_DECIMALS = {"digits": 2, "small": 2, "realistic": 3}
_HELD_OUT_ONE_IN = 6
"""Validation and evaluation each take one in this many of the wordings or formulas."""
_TRIES_PER_ANSWER = 200
_DIGITS = tuple(map(Decimal, range(1, 10)))
_MOST_DIGIT_STEPS = 3
_YEARLY_GROWTH = (0.97, 1.16)
_YEARLY_DRIFT = 0.25
"""How much of a row's share of its parent is drawn afresh each year."""


class GeneratorSettings(Settings):
    """Which problems are generated, and how hard they are."""

    domain: ClassVar[str]
    formulas: list[str] | None = None
    """Ids of the formulas to ask for; None for all that fit the other settings."""
    min_steps: int = Field(default=2, ge=2, le=10)
    max_steps: int = Field(default=6, ge=2, le=10)
    """Only finance has formulas of more than 6 steps."""
    years: int = Field(default=2, ge=1, le=4)
    """Columns in the table. Changes and averages need two."""
    distractor_rows: int = Field(default=2, ge=0, le=8)
    """Rows that the problem does not need."""
    asked_year: Literal["latest", "any"] = "any"
    figures: Literal["digits", "small", "realistic"] = "small"
    """Single digits or round figures, with exact results; or three to six digits, rounded to three decimals."""
    shuffle_rows: bool = True
    wordings: list[int] | None = Field(default=None, min_length=1)
    """Which phrasings of the question to use, by their numbers; None for all."""
    hold_out: Literal["instances", "wordings", "formulas"] = "instances"
    """What validation and evaluation have that training never sees."""

    @model_validator(mode="after")
    def _leaves_something_to_ask(self) -> Self:
        _split_formulas(self, "train")
        _split_wordings(self, "train")
        return self


class FinanceSettings(GeneratorSettings):
    domain = "finance"


class MedicineSettings(GeneratorSettings):
    domain = "medicine"


class MathsSettings(GeneratorSettings):
    domain = "maths"


def generate_problems(settings: GeneratorSettings, split: Split, size: int, seed: int = 0) -> list[Problem]:
    """Problems that take the formulas in turn. A shorter list is a prefix of a longer one.

    No problem is in two splits, whatever the seeds, since its own text decides which split may have it.
    """
    if split not in SPLITS:
        raise UserError(f"There is no split '{split}'. {suggest(split, SPLITS)}")
    formulas, wordings = _split_formulas(settings, split), _split_wordings(settings, split)
    rng = Random(f"{split}/{seed}")
    problems: list[Problem] = []
    while len(problems) < size:
        formula = formulas[len(problems) % len(formulas)]
        case, wording = _draw_case(formula, settings, rng), rng.choice(wordings)
        query = Query(case.question(wording, settings.figures == "realistic"), case.table())
        if SPLITS[_stable_hash(f"{query.question}\n{query.context}") % len(SPLITS)] != split:
            continue
        steps = case.solution()
        if any(step.result <= 0 for step in steps):
            continue
        reference = Reference(format_number(steps[-1].result), tuple(map(str, steps)), case.truth())
        columns = {"formula": formula.id, "wording": wording, "step_count": len(steps)}
        problems.append(Problem(f"{settings.domain}-{split}-{seed}-{len(problems)}", query, reference, columns))
    return problems


def _draw_case(formula: Formula, settings: GeneratorSettings, rng: Random) -> Case:
    latest = rng.choice(_LATEST_YEARS)
    years = range(latest - settings.years + 1, latest + 1)
    asked = latest if settings.asked_year == "latest" else rng.choice(years[formula.years - 1 :])
    rows = _choose_rows(formula, settings.distractor_rows, settings.shuffle_rows, rng)
    if settings.figures == "realistic":
        figures = _realistic_figures(formula, rows, len(years), rng)
    else:
        figures = _small_figures(formula, rows, len(years), years.index(asked), settings.figures == "digits", rng)
    return Case(formula, asked, years, figures, _DECIMALS[settings.figures])


def _selected_formulas(settings: GeneratorSettings) -> list[Formula]:
    known = load_catalogue(settings.domain).formulas
    for name in settings.formulas or ():
        if name not in known:
            raise UserError(f"There is no formula '{name}'. {suggest(name, known)}")
        if known[name].years > settings.years:
            raise UserError(f"Formula '{name}' compares two years. Set years to 2 or more, or leave it out.")
        if (count := len(known[name].steps)) > settings.max_steps and "max_steps" not in settings.model_fields_set:
            raise UserError(f"Formula '{name}' has {count} steps. Set max_steps to {count} or more.")
        if settings.figures == "digits" and not _suits_digits(known[name]):
            raise UserError(f"Formula '{name}' has no exact problems in single digits. Set figures to small.")
    named = known.values() if settings.formulas is None else [known[name] for name in dict.fromkeys(settings.formulas)]
    selected = [
        formula
        for formula in named
        if formula.years <= settings.years
        and settings.min_steps <= len(formula.steps) <= settings.max_steps
        and (settings.figures != "digits" or _suits_digits(formula))
    ]
    if not selected:
        raise UserError(
            f"No chosen formula has from {settings.min_steps} to {settings.max_steps} steps. "
            "Change formulas, min_steps or max_steps."
        )
    return selected


def _split_formulas(settings: GeneratorSettings, split: Split) -> list[Formula]:
    formulas = _selected_formulas(settings)
    if settings.hold_out != "formulas":
        return formulas
    # A formula that is a step of another would be seen in training all the same.
    intermediates = {step.name for formula in formulas for step in formula.steps[:-1]}
    candidates = sorted((each.id for each in formulas if each.name not in intermediates), key=_stable_hash)
    if len(formulas) < 3 or len(candidates) < 2:
        raise UserError(
            "Holding out formulas takes at least three, two of which are not steps of the others. "
            "Choose more formulas, or hold out instances."
        )
    count = max(1, len(candidates) // _HELD_OUT_ONE_IN)
    homes = dict.fromkeys(candidates[:count], "validation") | dict.fromkeys(candidates[count : 2 * count], "eval")
    return [formula for formula in formulas if homes.get(formula.id, "train") == split]


def _split_wordings(settings: GeneratorSettings, split: Split) -> Sequence[int]:
    wordings = range(len(load_catalogue(settings.domain).wordings))
    if settings.wordings and (settings.hold_out == "wordings" or not set(settings.wordings) <= set(wordings)):
        raise UserError(f"`wordings` takes numbers from 0 to {wordings[-1]}, in place of `hold_out: wordings`.")
    if settings.hold_out != "wordings":
        return settings.wordings or wordings
    count = len(wordings) // _HELD_OUT_ONE_IN
    shares = {"train": wordings[: -2 * count], "validation": wordings[-2 * count : -count], "eval": wordings[-count:]}
    return shares[split]


def _stable_hash(text: str) -> int:
    return int.from_bytes(sha256(text.encode()).digest()[:8])


def _choose_rows(formula: Formula, distractors: int, shuffle: bool, rng: Random) -> list[str]:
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


def _small_figures(
    formula: Formula, rows: Sequence[str], columns: int, asked_column: int, digits: bool, rng: Random
) -> dict[str, list[int]]:
    """Round figures for which every step is exact. With `digits`, amounts run from 1 to 9.

    A needed figure occurs once in its row and once in its column, except in a statement, which needs too many.
    """
    items = formula.catalogue.items
    if not (answers := _reachable_answers(formula, digits)):
        raise ValueError(f"No small figures give '{formula.id}' an answer on its scale; widen its scales.")
    # The answer is drawn first, so that no answer is much likelier than another.
    while not (inputs := _inputs_for(formula, rng.choice(answers), digits, rng)):
        pass
    needed = {(name, asked_column - lag): int(value) for (name, lag), value in inputs.items()}

    def fill(row: str, column: int) -> int:
        if (row, column) in needed:
            return needed[row, column]
        taken = {value for (name, position), value in needed.items() if name == row or position == column}
        while (value := int(rng.choice(_DIGITS if digits else items[row].scale))) in taken and not formula.is_statement:
            pass
        return value

    return {row: [fill(row, column) for column in range(columns)] for row in rows}


def _realistic_figures(formula: Formula, rows: Sequence[str], columns: int, rng: Random) -> dict[str, list[int]]:
    """Figures of three to six digits, each row a steady share of the total that it belongs to."""
    items = formula.catalogue.items

    @cache
    def history(name: str) -> list[float]:
        item = items[name]
        usual = rng.uniform(*item.size)
        if item.share_of:
            shares = [usual + _YEARLY_DRIFT * (rng.uniform(*item.size) - usual) for _ in range(columns)]
            return [total * share for total, share in zip(history(item.share_of), shares, strict=True)]
        figures = [usual]
        while len(figures) < columns:
            figures.append(figures[-1] * rng.uniform(*_YEARLY_GROWTH))
        return figures

    return {row: [round(figure) for figure in history(row)] for row in rows}


def _suits_digits(formula: Formula) -> bool:
    """Whether a formula has exact problems whose figures are all single digits."""
    stays_small = len(formula.steps) <= _MOST_DIGIT_STEPS or formula.is_statement
    has_only_amounts = all(_scale(formula, operand.scale, digits=True) == _DIGITS for operand in formula.inputs)
    return stays_small and has_only_amounts and len(_reachable_answers(formula, digits=True)) > 1


def _scale(formula: Formula, scale: Scale, digits: bool) -> Scale:
    return _DIGITS if digits and scale == formula.catalogue.amounts else scale


@cache
def _reachable_answers(formula: Formula, digits: bool) -> Scale:
    answers = _scale(formula, formula.scale, digits)
    return tuple(answer for answer in answers if _inputs_for(formula, answer, digits, Random(0)))


def _inputs_for(formula: Formula, answer: Decimal, digits: bool, rng: Random) -> dict[tuple[str, int], Decimal] | None:
    """The needed figures by (item, lag), found by splitting each result into two operands; None if that fails."""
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
            if formula.is_statement or len(set(inputs.values())) == len(inputs):
                return inputs
    return None


@cache
def _operand_pairs(left: Scale, symbol: str, right: Scale) -> Mapping[Decimal, list[tuple[Decimal, Decimal]]]:
    """For each exact result, the operands that give it."""
    return map_reduce(product(left, right), lambda pair: operate(pair[0], symbol, pair[1]))
