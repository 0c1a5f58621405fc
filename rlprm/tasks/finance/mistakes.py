"""Solutions of a generated problem with one planted, typed mistake, carried forward faithfully."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from random import Random
from typing import NamedTuple

from rlprm.arithmetic import COMMUTATIVE, SYMBOLS, format_number
from rlprm.tasks.derivations import CONSPICUOUS_SHARE, resembles, slips
from rlprm.tasks.finance.case import Calculation, Case, Term
from rlprm.types import Problem


class Mistake(NamedTuple):
    steps: Sequence[Calculation]
    answer: Decimal
    position: int
    """The index of the one wrong line. The answer's comes after the steps."""


Finder = Callable[[int], Iterator[Mistake]]
"""Every mistake of one kind that can be made at the step with the given index."""


def plant_mistake(problem: Problem, rng: Random) -> tuple[list[str], int, str]:
    """The lines of a solution with one mistake, its index and its type."""
    planter = _Planter(Case.of(problem), rng)
    error_types, finders, weights = zip(*planter.kinds(), strict=True)
    while True:
        [kind] = rng.choices(range(len(finders)), weights)
        index = rng.randrange(len(planter.steps))
        mistakes = list(finders[kind](index))
        if rng.random() >= CONSPICUOUS_SHARE:
            mistakes = [mistake for mistake in mistakes if planter.is_inconspicuous(mistake)]
        if mistakes:
            steps, answer, position = rng.choice(mistakes)
            return [*map(str, steps), f"Answer: {format_number(answer)}"], position, error_types[kind]


class _Planter:
    def __init__(self, case: Case, rng: Random) -> None:
        self.case = case
        self.catalogue = case.formula.catalogue
        self.rng = rng
        self.steps = case.solution()

    def kinds(self) -> list[tuple[str, Finder, float]]:
        """Each kind's error type and weight. Kinds that apply to few steps weigh more, to be drawn often enough."""

        return [
            ("formula", self._rewriting(self._swapped_operands), 2),
            ("formula", self._rewriting(self._other_operators), 2),
            ("formula", self._rewriting(self._other_items), 5),
            ("formula", self._rewriting(self._borrowed_operations), 1),
            ("formula", self._rewriting(self._borrowed_steps), 2),
            ("formula", self._rewriting(self._invented_names), 1),
            ("formula", self._skipped_intermediates, 3),
            ("rule", self._rewriting(self._other_rules), 12),
            ("row", self._rewriting(self._other_rows), 4),
            ("year", self._rewriting(partial(self._other_years, as_base=False)), 4),
            ("base", self._rewriting(partial(self._other_years, as_base=True)), 24),
            ("arithmetic", self._slips, 3),
            ("logic", self._underived_values, 1),
            ("logic", self._repeats, 0.5),
            ("logic", self._irrelevant_steps, 1),
            ("logic", self._wrong_answers, 1.5),
        ]

    def is_inconspicuous(self, mistake: Mistake) -> bool:
        if mistake.position == len(mistake.steps):
            return True
        wrong = mistake.steps[mistake.position]
        right = next((step for step in self.steps if step.name == wrong.name), self.steps[0])
        return resembles(wrong.result, right.result) and (self._is_exact(wrong) or not self._is_exact(right))

    def _is_exact(self, step: Calculation) -> bool:
        return not step.exact.scaleb(self.case.decimals) % 1

    # Wrong versions of one step. Their results are recomputed by `_rewriting`.

    def _swapped_operands(self, step: Calculation) -> Iterator[Calculation]:
        if step.symbol not in COMMUTATIVE:
            yield replace(step, left=step.right, right=step.left)

    def _other_operators(self, step: Calculation) -> Iterator[Calculation]:
        return (replace(step, symbol=symbol) for symbol in SYMBOLS if symbol != step.symbol)

    def _other_items(self, step: Calculation) -> Iterator[Calculation]:
        unused = [item for item in self.case.rows if item not in (step.left.name, step.right.name)]
        for term in step.terms:
            for item in unused:
                yield _substitute(step, term, self.case.read(item, self._year_of(term)))

    def _borrowed_operations(self, step: Calculation) -> Iterator[Calculation]:
        for other in self._stray_steps(self.steps.index(step)):
            yield replace(other, name=step.name)

    def _borrowed_steps(self, step: Calculation) -> Iterator[Calculation]:
        if step is not self.steps[-1]:
            yield from self._stray_steps(self.steps.index(step))

    def _invented_names(self, step: Calculation) -> Iterator[Calculation]:
        name = " ".join(map(self.rng.choice, self.catalogue.invented))
        if step is not self.steps[-1] and name not in self.catalogue.spellings:
            return (replace(variant, name=name) for variant in (step, *self._other_items(step)))
        return iter(())

    def _other_rules(self, step: Calculation) -> Iterator[Calculation]:
        rules = self.catalogue.rules
        for term in step.terms:
            for name, value in rules.items():
                if term.name in rules and value != term.value:
                    yield _substitute(step, term, Term(name, value))
                    yield _substitute(step, term, Term(term.name, value))

    def _other_rows(self, step: Calculation) -> Iterator[Calculation]:
        for term in self._readings(step):
            for item in self.case.rows:
                figure = self.case.figure(item, self._year_of(term))
                # A figure that is also in the right row would pass for a wrong year.
                if figure not in self.case.rows[term.name]:
                    yield _substitute(step, term, term._replace(value=figure))

    def _other_years(self, step: Calculation, as_base: bool) -> Iterator[Calculation]:
        """With `as_base`, dividing a change by the new figure and not the old; otherwise any other wrong year."""
        for term in self._readings(step):
            is_base = step.symbol == "/" and term is step.right and self._year_of(term) != self.case.asked_year
            for year in self.case.years:
                misread = self.case.read(term.name, year)
                takes_new_base = is_base and misread.value == self.case.figure(term.name, self.case.asked_year)
                if misread.value != term.value and takes_new_base == as_base:
                    yield _substitute(step, term, term._replace(value=misread.value))
                    if term.year and (year == self.case.asked_year or not as_base):
                        yield _substitute(step, term, misread)

    # Whole solutions.

    def _rewriting(self, variants: Callable[[Calculation], Iterator[Calculation]]) -> Finder:
        def find(index: int) -> Iterator[Mistake]:
            for variant in variants(self.steps[index]):
                yield from self._carry_forward(self.steps, index, variant)

        return find

    def _slips(self, index: int) -> Iterator[Mistake]:
        step = self.steps[index]
        for slip in slips(step.result, step.exact):
            yield from self._carry_forward(self.steps, index, replace(step, result=slip), recompute=False)

    def _skipped_intermediates(self, index: int) -> Iterator[Mistake]:
        """The step takes an intermediate's first ingredient in place of the intermediate."""
        for skipped, term, rest in self._omissions(index):
            shortcut = _substitute(self.steps[index], term, skipped.left)
            yield from self._carry_forward(rest, index - 1, shortcut)

    def _underived_values(self, index: int) -> Iterator[Mistake]:
        step = self.steps[index]
        for _, term, rest in self._omissions(index):
            for value in (term.value, self.rng.choice(slips(term.value))):
                yield from self._carry_forward(rest, index - 1, _substitute(step, term, term._replace(value=value)))
        for term in step.terms:
            if any(term.name == earlier.name for earlier in self.steps):
                miscopied = term._replace(value=self.rng.choice(slips(term.value)))
                yield from self._carry_forward(self.steps, index, _substitute(step, term, miscopied))

    def _repeats(self, index: int) -> Iterator[Mistake]:
        return (self._insert(step, index + 1) for step in self.steps[: index + 1])

    def _irrelevant_steps(self, index: int) -> Iterator[Mistake]:
        # Any earlier, a stray step could not be told from a wrong attempt at an intermediate.
        if index >= len(self.steps) - 2:
            for stray in self._stray_steps(index + 1):
                yield self._insert(stray, index + 1)

    def _wrong_answers(self, index: int) -> Iterator[Mistake]:
        written, answer = self.steps[: index + 1], self.steps[-1].result
        if len(written) < len(self.steps):
            values = [written[-1].result]
        else:
            values = [value for value in (*slips(answer), *(step.result for step in written)) if value != answer]
        return (Mistake(written, value, index + 1) for value in values)

    def _carry_forward(
        self, steps: Sequence[Calculation], index: int, wrong: Calculation, recompute: bool = True
    ) -> Iterator[Mistake]:
        """The solution that builds on `wrong` in place of `steps[index]`, unless it would divide by zero."""
        lines, changed = list(steps[:index]), dict[str, Term]()
        for original in steps[index:]:
            step = original if changed else wrong
            if changed or recompute:
                left, right = (changed.get(term.name, term) for term in step.terms)
                try:
                    step = self.case.calculate(step.name, left, step.symbol, right)
                except ArithmeticError:
                    return
            lines.append(step)
            changed[original.name] = Term(step.name, step.result)
        yield Mistake(lines, lines[-1].result, index)

    def _insert(self, step: Calculation, position: int) -> Mistake:
        return Mistake([*self.steps[:position], step, *self.steps[position:]], self.steps[-1].result, position)

    def _omissions(self, index: int) -> Iterator[tuple[Calculation, Term, list[Calculation]]]:
        """Each intermediate that only this step uses, the term that cites it, and the solution without it."""
        cited = [term.name for step in self.steps for term in step.terms]
        for term in self.steps[index].terms:
            for earlier in self.steps[:index]:
                if earlier.name == term.name and cited.count(term.name) == 1:
                    yield earlier, term, [step for step in self.steps if step is not earlier]

    def _stray_steps(self, index: int) -> Iterator[Calculation]:
        """Other formulas' steps that the table and the results before `index` are enough for."""
        available = {*(step.name for step in self.steps[:index]), *self.case.rows}
        for formula in self.catalogue.quantities.values():
            is_ready = all(each.name in available and each.lag < self.case.formula.years for each in formula.operands)
            if is_ready and formula not in self.case.formula.steps:
                yield self.case.work_out(formula, self.steps[:index])

    def _readings(self, step: Calculation) -> list[Term]:
        return [term for term in step.terms if term.name in self.case.rows]

    def _year_of(self, term: Term) -> int:
        return term.year or self.case.asked_year


def _substitute(step: Calculation, old: Term, new: Term) -> Calculation:
    return replace(step, left=new) if old is step.left else replace(step, right=new)
