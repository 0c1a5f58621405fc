import re
from collections import Counter
from fractions import Fraction
from operator import add, mul, sub, truediv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlprm.errors import UserError
from rlprm.labelling.corruptions import corrupted_traces, is_corruptible
from rlprm.tasks.finance import FinanceSettings, check_steps, generate_problems
from rlprm.tasks.finance.case import load_catalogue
from rlprm.types import Problem, Query, Reference

CATALOGUE = load_catalogue("finance")
EQUATION = re.compile(r"(?:.* )?(-?[\d.]+) ([-+*/]) (-?[\d.]+) = \$?(-?[\d.]*\d)")

GROWTH = Problem(
    "growth",
    Query("By how much did sales grow in 2019?", "Item | 2019 | 2018\nSales | 812 | 790\nCosts | 655 | (640)"),
    Reference("2.78%", ("812 - 790 = 22", "22 / 790 = 0.02785")),
)
PENS = Problem(
    "pens",
    Query("Ana buys 3 boxes of 4 pens from a shelf of 7 boxes. Each pen costs $5. What does she pay?"),
    Reference("60", ("She buys 3 * 4 = 12 pens.", "The 12 pens cost 12 * 5 = $60 in all.")),
)


def is_true(step):
    left, symbol, right, result = EQUATION.match(step).groups()
    exact = {"+": add, "-": sub, "*": mul, "/": truediv}[symbol](Fraction(left), Fraction(right))
    return abs(exact - Fraction(result)) <= Fraction(1, 200)


def error_of(trace):
    return next(filter(None, trace.errors), None)


@settings(max_examples=200)
@given(
    formula=st.sampled_from(sorted(CATALOGUE.formulas)),
    figures=st.sampled_from(["small", "realistic"]),
    years=st.integers(2, 4),
    distractors=st.integers(0, 8),
    seed=st.integers(0, 10_000),
)
def test_the_checker_finds_exactly_the_planted_error(formula, figures, years, distractors, seed):
    chosen = FinanceSettings(
        formulas=[formula], max_steps=10, figures=figures, years=years, distractor_rows=distractors
    )
    [problem] = generate_problems(chosen, "train", 1, seed)
    for labelled in corrupted_traces([problem], 20, seed):
        assert tuple(check_steps(problem, labelled.trace.steps)) == labelled.errors


@pytest.fixture(scope="module")
def traces():
    return corrupted_traces(generate_problems(FinanceSettings(), "train", 300), 1200, seed=0)


def test_labels_are_true_then_false_once_then_unknown(traces):
    for labelled in traces:
        assert labelled.trace.steps[-1].startswith("Answer: ")
        assert len(labelled.labels) == len(labelled.trace.steps)
        assert re.fullmatch("T+|T*FN*", "".join(str(label)[0] for label in labelled.labels))
        assert [label is False for label in labelled.labels] == [error is not None for error in labelled.errors]


def test_errors_spread_over_types_and_positions(traces):
    counts = Counter(map(error_of, traces))
    assert set(counts) == {None, "formula", "rule", "row", "year", "base", "logic", "arithmetic"}
    assert 0.15 < counts[None] / len(traces) < 0.25
    assert {each.labels.index(False) for each in traces if error_of(each)} >= set(range(6))


def test_only_an_arithmetic_error_has_wrong_arithmetic(traces):
    for labelled in traces:
        for step, error in zip(labelled.trace.steps[:-1], labelled.errors, strict=False):
            assert is_true(step) == (error != "arithmetic")


def test_wrong_results_mostly_look_as_round_as_right_ones(traces):
    wrong = [each.trace.steps[each.labels.index(False)] for each in traces if error_of(each)]
    results = [step.split()[-1] for step in wrong]
    plain = [result for result in results if result[0] != "-" and len(result.replace(".", "").strip("0")) <= 2]
    assert len(plain) > 0.85 * len(results)


def test_the_seed_decides_the_traces():
    problems = [*generate_problems(FinanceSettings(), "train", 5), GROWTH, PENS]
    assert corrupted_traces(problems, 40, seed=1) == corrupted_traces(problems, 40, seed=1)
    assert corrupted_traces(problems, 40, seed=1) != corrupted_traces(problems, 40, seed=2)


@pytest.mark.parametrize("problem", [GROWTH, PENS], ids=lambda problem: problem.id)
def test_plain_arithmetic_is_corrupted_once_and_carried_forward(problem):
    labelled_traces = corrupted_traces([problem], 200, seed=0)
    assert set(map(error_of, labelled_traces)) == {None, "row", "formula", "arithmetic"}
    for labelled in labelled_traces:
        first, second, answer = labelled.trace.steps
        assert (answer == f"Answer: {problem.reference.answer}") == all(labelled.labels)
        for step, gold, label in zip((first, second), problem.reference.steps, labelled.labels, strict=False):
            assert (step == gold) == (label is True)
        if labelled.labels[0] is False:
            assert EQUATION.match(second)[1] == EQUATION.match(first)[4]
            assert is_true(second)
        if error_of(labelled) != "arithmetic":
            assert is_true(first)


def test_the_answer_keeps_its_unit_and_rounding():
    for labelled in corrupted_traces([GROWTH], 50, seed=0):
        *_, last, answer = labelled.trace.steps
        percent = re.fullmatch(r"Answer: (-?\d+(?:\.\d\d?)?)%", answer)[1]
        assert abs(Fraction(percent) - 100 * Fraction(last.split()[-1])) <= Fraction(1, 200)


def test_a_wrong_figure_comes_from_the_report_and_is_no_year():
    wrong = [each for each in corrupted_traces([GROWTH], 100, seed=0) if error_of(each) == "row"]
    cited = {figure for each in wrong for figure in each.trace.steps[each.labels.index(False)].split()[:3:2]}
    assert cited - {"812", "790", "22"} == {"655", "640"}


def test_adding_in_another_order_is_not_called_an_error():
    query = Query("What is the total?", "North | 31\nSouth | 42\nEast | 53\nStaff | 64")
    problem = Problem("total", query, Reference("126", ("31 + 42 = 73", "73 + 53 = 126")))
    wrong = [each for each in corrupted_traces([problem], 100, seed=0) if each.errors[0] == "row"]
    assert {each.trace.steps[0] for each in wrong} == {"64 + 42 = 106", "31 + 64 = 95"}


def test_prose_keeps_its_separators_and_the_order_of_operations():
    steps = ("Rent is 1,200+300x2=$1,800 a month.", "A year of $1,800 is 1,800*12=$21,600.")
    problem = Problem("rent", Query("What is a year's rent?"), Reference("21600", steps))
    solutions = {each.trace.steps for each in corrupted_traces([problem], 300, seed=0)}
    assert ("Rent is 1,200-300x2=$600 a month.", "A year of $600 is 600*12=$7,200.", "Answer: 7200") in solutions


UNUSABLE = [
    Problem("no steps", Query("Who?"), Reference("Ana")),
    Problem("no arithmetic", Query("Who?"), Reference("Ana", ("Ana is the eldest.",))),
    Problem("comparison", Query("Is it larger?"), Reference("yes", ("9 - 4 = 5", "5 > 3 = yes"))),
    Problem("brackets", Query("How many?"), Reference("14", ("(3 + 4) * 2 = 14",))),
    Problem("spans", Query("Which?"), Reference(("4", "5"), ("2 + 2 = 4",))),
]


def test_problems_that_cannot_be_corrupted_are_passed_over():
    assert {each.trace.query.question for each in corrupted_traces([*UNUSABLE, PENS], 30, 0)} == {PENS.query.question}


@pytest.mark.parametrize("problems", [[], UNUSABLE])
def test_having_nothing_to_corrupt_is_refused(problems):
    with pytest.raises(UserError, match="gold steps"):
        corrupted_traces(problems, 10, seed=0)


def test_steps_that_name_their_results_can_be_corrupted_and_algebra_cannot():
    def problem(*steps):
        return Problem("p", Query("5 days late, with 3 of grace?"), Reference("6", steps))

    assert is_corruptible(problem("Days in default = 5 - 3 = 2", "Late fee = 2 * 3 = 6"))
    assert not is_corruptible(problem("2x = 2 * 3 = 6"))
