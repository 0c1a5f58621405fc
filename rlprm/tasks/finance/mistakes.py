"""Solutions of a generated problem with one planted, typed mistake, carried forward faithfully."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import product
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


def plant_mistake(problem: Problem, rng: Random) -> tuple[list[str], int, str]:
    """The lines of a solution with one mistake, its index and its type."""
    (steps, answer, position), error_type = _Planter(Case.of(problem), rng).draw()
    return [*map(str, steps), f"Answer: {format_number(answer)}"], position, error_type


class _Planter:
    def __init__(self, case: Case, rng: Random) -> None:
        self.case, self.rng = case, rng
        self.catalogue, self.steps = case.formula.catalogue, case.solution()

    def draw(self) -> tuple[Mistake, str]:
        # Each kind's error type and weight. Kinds that apply to few steps weigh more, to be drawn often enough.
        kinds: list[tuple[str, Callable[[Calculation], Iterator[Calculation | Mistake | None]], float]] = [
            ("formula", self._swapped_operands, 2),
            ("formula", self._other_operators, 2),
            ("formula", self._other_items, 5),
            ("formula", self._borrowed_operations, 1),
            ("formula", self._borrowed_steps, 2),
            ("formula", self._invented_names, 1),
            ("formula", self._skipped_intermediates, 3),
            ("rule", self._other_rules, 12),
            ("row", self._other_rows, 4),
            ("year", partial(self._other_years, as_base=False), 4),
            ("base", partial(self._other_years, as_base=True), 24),
            ("arithmetic", self._slips, 3),
            ("logic", self._underived_values, 1),
            ("logic", self._repeats, 0.5),
            ("logic", self._irrelevant_steps, 1),
            ("logic", self._wrong_answers, 1.5),
        ]
        while True:
            [(error_type, find, _)] = self.rng.choices(kinds, [weight for _, _, weight in kinds])
            step = self.rng.choice(self.steps)
            found = (self._carry_forward(step, each) if isinstance(each, Calculation) else each for each in find(step))
            mistakes = list(filter(None, found))
            if self.rng.random() >= CONSPICUOUS_SHARE:
                mistakes = list(filter(self._is_inconspicuous, mistakes))
            if mistakes:
                return self.rng.choice(mistakes), error_type

    def _is_inconspicuous(self, mistake: Mistake) -> bool:
        if mistake.position == len(mistake.steps):
            return True
        wrong = mistake.steps[mistake.position]
        right = next((step for step in self.steps if step.name == wrong.name), self.steps[0])
        return resembles(wrong.result, right.result) and (self._is_exact(wrong) or not self._is_exact(right))

    def _is_exact(self, step: Calculation) -> bool:
        return not step.exact.scaleb(self.case.decimals) % 1

    # Wrong versions of one step. `draw` recomputes their results, and carries them forward.

    def _swapped_operands(self, step: Calculation) -> Iterator[Calculation]:
        if step.symbol not in COMMUTATIVE:
            yield replace(step, left=step.right, right=step.left)

    def _other_operators(self, step: Calculation) -> Iterator[Calculation]:
        return (replace(step, symbol=symbol) for symbol in SYMBOLS if symbol != step.symbol)

    def _other_items(self, step: Calculation) -> Iterator[Calculation]:
        unused = [item for item in self.case.rows if item not in (step.left.name, step.right.name)]
        for term, item in product(step.terms, unused):
            yield _substitute(step, term, self.case.read(item, self._year_of(term)))

    def _borrowed_operations(self, step: Calculation) -> Iterator[Calculation]:
        for other in self._stray_steps(self._up_to(step)[:-1]):
            yield replace(other, name=step.name)

    def _borrowed_steps(self, step: Calculation) -> Iterator[Calculation]:
        if step is not self.steps[-1]:
            yield from self._stray_steps(self._up_to(step)[:-1])

    def _invented_names(self, step: Calculation) -> Iterator[Calculation]:
        name = " ".join(map(self.rng.choice, self.catalogue.invented))
        if step is not self.steps[-1] and name not in self.catalogue.spellings:
            yield from (replace(variant, name=name) for variant in (step, *self._other_items(step)))

    def _other_rules(self, step: Calculation) -> Iterator[Calculation]:
        rules = self.catalogue.rules
        for term, (name, value) in product(step.terms, rules.items()):
            if term.name in rules and value != term.value:
                yield _substitute(step, term, Term(name, value))
                yield _substitute(step, term, Term(term.name, value))

    def _other_rows(self, step: Calculation) -> Iterator[Calculation]:
        for term, item in product(self._readings(step), self.case.rows):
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

    def _slips(self, step: Calculation) -> Iterator[Mistake | None]:
        for slip in slips(step.result, step.exact):
            yield self._carry_forward(step, replace(step, result=slip), recompute=False)

    def _skipped_intermediates(self, step: Calculation) -> Iterator[Mistake | None]:
        """The step takes an intermediate's first ingredient in place of the intermediate."""
        for term, source in self._sources(step, used_once=True):
            yield self._carry_forward(step, _substitute(step, term, source.left), omitted=source)

    def _underived_values(self, step: Calculation) -> Iterator[Mistake | None]:
        for term, source in self._sources(step, used_once=True):
            for value in (term.value, self.rng.choice(slips(term.value))):
                yield self._carry_forward(step, _substitute(step, term, term._replace(value=value)), omitted=source)
        for term, _ in self._sources(step, used_once=False):
            miscopied = term._replace(value=self.rng.choice(slips(term.value)))
            yield self._carry_forward(step, _substitute(step, term, miscopied))

    def _repeats(self, step: Calculation) -> Iterator[Mistake]:
        return (self._insert_after(step, earlier) for earlier in self._up_to(step))

    def _irrelevant_steps(self, step: Calculation) -> Iterator[Mistake]:
        # Any earlier, a stray step could not be told from a wrong attempt at an intermediate.
        if step in self.steps[-2:]:
            yield from (self._insert_after(step, stray) for stray in self._stray_steps(self._up_to(step)))

    def _wrong_answers(self, step: Calculation) -> Iterator[Mistake]:
        written, values = self._up_to(step), [step.result]
        if step is self.steps[-1]:
            values = [each for each in (*slips(step.result), *(each.result for each in written)) if each != step.result]
        return (Mistake(written, value, len(written)) for value in values)

    def _carry_forward(
        self, right: Calculation, wrong: Calculation, omitted: Calculation | None = None, recompute: bool = True
    ) -> Mistake | None:
        """The solution that builds on `wrong` in place of `right`; None if it would divide by zero."""
        steps = [step for step in self.steps if step is not omitted]
        index, changed = steps.index(right), dict[str, Term]()
        for position, original in enumerate(steps[index:], start=index):
            step = original if changed else wrong
            if changed or recompute:
                first, second = (changed.get(term.name, term) for term in step.terms)
                try:
                    step = self.case.calculate(step.name, first, step.symbol, second)
                except ArithmeticError:
                    return None
            steps[position], changed[original.name] = step, Term(step.name, step.result)
        return Mistake(steps, steps[-1].result, index)

    def _insert_after(self, step: Calculation, extra: Calculation) -> Mistake:
        position = self.steps.index(step) + 1
        return Mistake([*self.steps[:position], extra, *self.steps[position:]], self.steps[-1].result, position)

    def _up_to(self, step: Calculation) -> list[Calculation]:
        return self.steps[: self.steps.index(step) + 1]

    def _sources(self, step: Calculation, used_once: bool) -> Iterator[tuple[Term, Calculation]]:
        """Each term that cites an earlier step, with that step."""
        cited = [term.name for each in self.steps for term in each.terms]
        for term, source in product(step.terms, self.steps):
            if source.name == term.name and (not used_once or cited.count(term.name) == 1):
                yield term, source

    def _stray_steps(self, earlier: Sequence[Calculation]) -> Iterator[Calculation]:
        """Other formulas' steps that the table and the earlier results are enough for."""
        available = {*(step.name for step in earlier), *self.case.rows}
        for formula in self.catalogue.quantities.values():
            is_ready = all(each.name in available and each.lag < self.case.formula.years for each in formula.operands)
            if is_ready and formula not in self.case.formula.steps:
                yield self.case.work_out(formula, earlier)

    def _readings(self, step: Calculation) -> list[Term]:
        return [term for term in step.terms if term.name in self.case.rows]

    def _year_of(self, term: Term) -> int:
        return term.year or self.case.asked_year


def _substitute(step: Calculation, old: Term, new: Term) -> Calculation:
    return replace(step, left=new) if old is step.left else replace(step, right=new)
