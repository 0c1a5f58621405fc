"""Solutions of a generated problem with one planted, typed mistake, carried forward faithfully."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from rlprm.tasks.generated.arithmetic import COMMUTATIVE, OPERATORS, resembles, slips
from rlprm.tasks.generated.case import Case
from rlprm.tasks.generated.steps import FinalAnswer, Step, Term

CONSPICUOUS_SHARE = 0.15
"""How often a mistake is kept although its result is negative, inexact or far too large, as a policy's often is."""


@dataclass(frozen=True)
class Mistake:
    lines: Sequence[Step | FinalAnswer]
    position: int
    """The index of the one wrong line."""


Finder = Callable[[int], Iterator[Mistake]]
"""Every mistake of one kind that can be made at the step with the given index."""


def plant_mistake(case: Case, rng: Random) -> tuple[list[str], int, str]:
    """The lines of a solution with one mistake, its index and its type."""
    planter = _Planter(case, rng)
    error_types, finders, weights = zip(*planter.kinds(), strict=True)
    while True:
        [kind] = rng.choices(range(len(finders)), weights)
        index = rng.randrange(len(planter.steps))
        mistakes = list(finders[kind](index))
        if rng.random() >= CONSPICUOUS_SHARE:
            mistakes = [mistake for mistake in mistakes if planter.is_inconspicuous(mistake)]
        if mistakes:
            mistake = rng.choice(mistakes)
            return list(map(str, mistake.lines)), mistake.position, error_types[kind]


class _Planter:
    def __init__(self, case: Case, rng: Random) -> None:
        self.case = case
        self.catalogue = case.formula.catalogue
        self.rng = rng
        self.steps = case.solution()

    def kinds(self) -> list[tuple[str, Finder, float]]:
        """Each kind's error type and weight. Kinds that apply to few steps weigh more, to be drawn often enough."""

        def rewriting(variants: Callable[[Step], Iterator[Step]]) -> Finder:
            return partial(self._rewrites, variants)

        return [
            ("formula", rewriting(self._swapped_operands), 2),
            ("formula", rewriting(self._other_operators), 2),
            ("formula", rewriting(self._other_items), 5),
            ("formula", rewriting(self._borrowed_operations), 1),
            ("formula", rewriting(self._borrowed_steps), 2),
            ("formula", rewriting(self._invented_names), 1),
            ("formula", self._skipped_intermediates, 3),
            ("rule", rewriting(self._other_rules), 12),
            ("row", rewriting(self._other_rows), 4),
            ("year", rewriting(partial(self._other_years, as_base=False)), 4),
            ("base", rewriting(partial(self._other_years, as_base=True)), 24),
            ("arithmetic", self._slips, 3),
            ("logic", self._underived_values, 1),
            ("logic", self._repeats, 0.5),
            ("logic", self._irrelevant_steps, 1),
            ("logic", self._wrong_answers, 1.5),
        ]

    def is_inconspicuous(self, mistake: Mistake) -> bool:
        wrong = mistake.lines[mistake.position]
        if isinstance(wrong, FinalAnswer):
            return True
        right = next((step for step in self.steps if step.name == wrong.name), self.steps[0])
        return resembles(wrong.result, right.result) and (self._is_exact(wrong) or not self._is_exact(right))

    def _is_exact(self, step: Step) -> bool:
        return not step.exact.scaleb(self.case.decimals) % 1

    # Wrong versions of one step. Their results are recomputed by `_rewrites`.

    def _swapped_operands(self, step: Step) -> Iterator[Step]:
        if step.symbol not in COMMUTATIVE:
            yield replace(step, left=step.right, right=step.left)

    def _other_operators(self, step: Step) -> Iterator[Step]:
        return (replace(step, symbol=symbol) for symbol in OPERATORS if symbol != step.symbol)

    def _other_items(self, step: Step) -> Iterator[Step]:
        unused = [item for item in self.case.rows if item not in (step.left.name, step.right.name)]
        for term in step.terms:
            for item in unused:
                yield _substitute(step, term, self.case.read(item, self._year_of(term)))

    def _borrowed_operations(self, step: Step) -> Iterator[Step]:
        for other in self._stray_steps(self.steps.index(step)):
            yield replace(other, name=step.name)

    def _borrowed_steps(self, step: Step) -> Iterator[Step]:
        if step is not self.steps[-1]:
            yield from self._stray_steps(self.steps.index(step))

    def _invented_names(self, step: Step) -> Iterator[Step]:
        name = " ".join(map(self.rng.choice, self.catalogue.invented))
        if step is not self.steps[-1] and name not in self.catalogue.spellings:
            return (replace(variant, name=name) for variant in (step, *self._other_items(step)))
        return iter(())

    def _other_rules(self, step: Step) -> Iterator[Step]:
        rules = self.catalogue.rules
        for term in step.terms:
            for name, value in rules.items():
                if term.name in rules and value != term.value:
                    yield _substitute(step, term, Term(name, value))
                    yield _substitute(step, term, Term(term.name, value))

    def _other_rows(self, step: Step) -> Iterator[Step]:
        for term in self._readings(step):
            for item in self.case.rows:
                figure = self.case.figure(item, self._year_of(term))
                # A figure that is also in the right row would pass for a wrong year.
                if figure not in self.case.rows[term.name]:
                    yield _substitute(step, term, replace(term, value=figure))

    def _other_years(self, step: Step, as_base: bool) -> Iterator[Step]:
        """With `as_base`, dividing a change by the new figure and not the old; otherwise any other wrong year."""
        for term in self._readings(step):
            is_base = step.symbol == "/" and term is step.right and self._year_of(term) != self.case.asked_year
            for year in self.case.years:
                misread = self.case.read(term.name, year)
                takes_new_base = is_base and misread.value == self.case.figure(term.name, self.case.asked_year)
                if misread.value != term.value and takes_new_base == as_base:
                    yield _substitute(step, term, replace(term, value=misread.value))
                    if term.year and (year == self.case.asked_year or not as_base):
                        yield _substitute(step, term, misread)

    # Whole solutions.

    def _rewrites(self, variants: Callable[[Step], Iterator[Step]], index: int) -> Iterator[Mistake]:
        for variant in variants(self.steps[index]):
            yield from self._carry_forward(self.steps, index, variant)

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
                yield from self._carry_forward(rest, index - 1, _substitute(step, term, replace(term, value=value)))
        for term in step.terms:
            if any(term.name == earlier.name for earlier in self.steps):
                miscopied = replace(term, value=self.rng.choice(slips(term.value)))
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
        return (Mistake([*written, FinalAnswer(value)], index + 1) for value in values)

    def _carry_forward(
        self, steps: Sequence[Step], index: int, wrong: Step, recompute: bool = True
    ) -> Iterator[Mistake]:
        """The solution that builds on `wrong` in place of `steps[index]`, unless it would divide by zero."""
        lines, changed = list(steps[:index]), dict[str, Term]()
        for original in steps[index:]:
            step = original if changed else wrong
            if changed or recompute:
                left, right = (changed.get(term.name, term) for term in step.terms)
                try:
                    step = Step.computed(step.name, left, step.symbol, right, self.case.decimals)
                except ArithmeticError:
                    return
            lines.append(step)
            changed[original.name] = Term(step.name, step.result)
        yield Mistake([*lines, FinalAnswer(lines[-1].result)], index)

    def _insert(self, step: Step, position: int) -> Mistake:
        return Mistake(
            [*self.steps[:position], step, *self.steps[position:], FinalAnswer(self.steps[-1].result)], position
        )

    def _omissions(self, index: int) -> Iterator[tuple[Step, Term, list[Step]]]:
        """Each intermediate that only this step uses, the term that cites it, and the solution without it."""
        cited = [term.name for step in self.steps for term in step.terms]
        for term in self.steps[index].terms:
            for earlier in self.steps[:index]:
                if earlier.name == term.name and cited.count(term.name) == 1:
                    yield earlier, term, [step for step in self.steps if step is not earlier]

    def _stray_steps(self, index: int) -> Iterator[Step]:
        """Other formulas' steps that the table and the results before `index` are enough for."""
        results = {step.name: step.result for step in self.steps[:index]}
        available = {*results, *self.case.rows}
        planned = {step.name for step in self.steps}
        for quantity in self.catalogue.quantities.values():
            if quantity.name not in planned and all(
                operand.name in available and operand.lag < self.case.formula.years for operand in quantity.operands
            ):
                yield self.case.work_out(quantity, results)

    def _readings(self, step: Step) -> list[Term]:
        return [term for term in step.terms if term.name in self.case.rows]

    def _year_of(self, term: Term) -> int:
        return term.year or self.case.asked_year


def _substitute(step: Step, old: Term, new: Term) -> Step:
    return replace(step, left=new) if old is step.left else replace(step, right=new)
