import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm.errors import UserError
from rlprm.tasks.finance import FinanceSettings, check_steps, generate_problems
from rlprm.tasks.finance.case import Case, load_catalogue
from rlprm.types import Problem, Query, Reference


def problem_for(formula, rows):
    case = Case(load_catalogue("finance").formulas[formula], 2023, [2021, 2022, 2023], rows, decimals=2)
    return Problem("example", Query("", case.table()), Reference("", truth=case.truth()))


QUICK = problem_for(
    "quick_ratio",
    {
        "current assets": [70, 90, 80],
        "inventory": [20, 30, 50],
        "current liabilities": [40, 60, 10],
        "cash": [9, 8, 20],
    },
)
ASSETS = "Quick assets = current assets - inventory = 80 - 50 = 30"
RATIO = "Quick ratio = quick assets / current liabilities = 30 / 10 = 3"
STRAY = "Working capital = current assets - current liabilities = 80 - 10 = 70"


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (ASSETS, None),
        ("  QUICK ASSETS 2023=Current assets (2023) - inventory=80-50=30.0.", None),
        ("Quick assets = current assets + inventory = 80 + 50 = 130", "formula"),
        ("Quick assets = current assets - inventory = 80 + 50 = 130", "formula"),
        ("Quick assets = inventory - current assets = 50 - 80 = -30", "formula"),
        ("Quick assets = current assets - cash = 80 - 20 = 60", "formula"),
        ("Net assets = current assets - inventory = 80 - 50 = 30", "formula"),
        ("Quick ratio = current assets / current liabilities = 80 / 10 = 8", "formula"),
        (STRAY, "formula"),
        ("Quick assets = current assets - inventory = 80 - 20 = 60", "year"),
        ("Quick assets = current assets - inventory = 90 - 30 = 60", "year"),
        ("Quick assets = current assets 1999 - inventory = 80 - 50 = 30", "year"),
        ("Quick assets = current assets - inventory = 80 - 10 = 70", "row"),
        ("Quick assets = current assets - inventory = 80 - 55 = 25", "row"),
        ("Quick assets = current assets - inventory = 80 - 50 = 40", "arithmetic"),
        ("Quick assets = current assets - inventory = 80 - 50 = 30.004", "arithmetic"),
        (RATIO, "logic"),
        ("Answer: 3", "logic"),
        ("Quick assets = 80 - 50 = 30", "logic"),
        ("Let me think.", "logic"),
        ("", "logic"),
    ],
)
def test_a_first_step_gets_its_error_type(step, error):
    assert check_steps(QUICK, [step]) == [error]


@pytest.mark.parametrize(
    ("rest", "errors"),
    [
        ([RATIO, "Answer: 3"], [None, None]),
        ([RATIO, "Answer: 30"], [None, "logic"]),
        ([RATIO, "Answer: 3 or 4"], [None, "logic"]),
        (["Answer: 30"], ["logic"]),
        ([ASSETS, RATIO], ["logic", None]),
        ([STRAY, RATIO], ["logic", None]),
        ([RATIO, "Answer: 3", "Answer: 3"], [None, None, "logic"]),
        (["Quick ratio = quick assets / current liabilities = 40 / 10 = 4", "Answer: 4"], ["logic", None]),
        ([STRAY, "Quick ratio = working capital / current liabilities = 70 / 10 = 7"], ["logic", "formula"]),
        ([f"{RATIO}\n\nAnswer: 3"], [None]),
        ([f"{RATIO}\nAnswer: 4"], ["logic"]),
    ],
)
def test_later_steps_are_judged_by_what_came_before(rest, errors):
    assert check_steps(QUICK, [ASSETS, *rest]) == [None, *errors]


@pytest.mark.parametrize(
    ("wrong", "name", "error"),
    [
        ("Quick assets = current assets - inventory = 80 - 50 = 70", "quick assets", "arithmetic"),
        ("Quick assets = 70", "quick assets", "logic"),
        (STRAY, "working capital", "formula"),
    ],
)
def test_carrying_a_wrong_result_forward_is_no_new_error(wrong, name, error):
    steps = [wrong, f"Quick ratio = {name} / current liabilities = 70 / 10 = 7", "Answer: 7"]
    assert check_steps(QUICK, steps) == [error, None, None]


def test_a_correction_is_not_a_repeat():
    slip = "Quick assets = current assets - inventory = 80 - 50 = 40"
    assert check_steps(QUICK, [slip, ASSETS, RATIO]) == ["arithmetic", None, None]


def test_dividing_by_a_derived_zero_is_an_error_and_not_a_crash():
    problem = problem_for("equity_multiplier", {"total assets": [1, 2, 80], "total liabilities": [3, 4, 60]})
    steps = ["Equity = 0", "Equity multiplier = total assets / equity = 80 / 0 = 0"]
    assert check_steps(problem, steps) == ["logic", "arithmetic"]


@pytest.mark.parametrize(
    ("division", "error"),
    [
        ("revenue 2022 = 20 / 60 = 0.33", None),
        ("revenue = 20 / 60 = 33.3%", None),
        ("revenue 2022 = 20 / 60 = 0.3", "arithmetic"),
        ("revenue 2023 = 20 / 80 = 0.25", "base"),
        ("revenue 2022 = 20 / 80 = 0.25", "base"),
        ("revenue 2021 = 20 / 50 = 0.4", "year"),
    ],
)
def test_growth_is_measured_against_the_earlier_year(division, error):
    problem = problem_for("revenue_growth", {"revenue": [50, 60, 80]})
    change = "Revenue change = revenue 2023 - revenue 2022 = 80 - 60 = 20"
    assert check_steps(problem, [change, f"Revenue growth = revenue change / {division}"]) == [None, error]


BANK = problem_for(
    "tier_1_surplus", {"CET1 capital": [1, 2, 50], "AT1 capital": [3, 4, 10], "risk-weighted assets": [5, 6, 200]}
)


@pytest.mark.parametrize(
    ("working", "error"),
    [
        ("risk-weighted assets * tier 1 minimum = 200 * 0.06 = 12", None),
        ("6% * risk-weighted assets = 6% * 200 = 12", None),
        ("risk-weighted assets * tier 1 minimum = 200 * 0.08 = 16", "rule"),
        ("total capital minimum * risk-weighted assets = 0.08 * 200 = 16", "rule"),
    ],
)
def test_thresholds_must_be_known(working, error):
    assert check_steps(BANK, [f"Required tier 1 = {working}"]) == [error]


def test_operands_may_commute_and_independent_steps_come_in_any_order():
    steps = [
        "Required tier 1 = tier 1 minimum * risk-weighted assets = 200 * 0.06 = 12",
        "Tier 1 capital = AT1 capital + CET1 capital = 10 + 50 = 60",
        "Tier 1 surplus = tier 1 capital - required tier 1 = 60 - 12 = 48",
        "Answer: 48",
    ]
    assert check_steps(BANK, steps) == [None] * 4


@pytest.mark.parametrize("figures", ["digits", "small", "realistic"])
def test_every_gold_solution_passes(figures):
    for problem in generate_problems(
        FinanceSettings(figures=figures), "train", 2 * len(load_catalogue("finance").formulas)
    ):
        assert not any(check_steps(problem, [*problem.reference.steps, f"Answer: {problem.reference.answer}"]))


NAMES = st.sampled_from(["Quick assets", "quick ratio", "inventory", "current assets 2040", "2", "revenue", ""])
NUMBERS = st.sampled_from(["0", "-0.0", "30", "1,000", "5%", "9" * 15, "9" * 400, "NaN", "1e9"])
SYMBOLS = st.sampled_from("+-*/=")
NEAR_STEPS = st.builds(
    "{} = {} {} {} = {} {} {} = {}".format, NAMES, NAMES, SYMBOLS, NAMES, NUMBERS, SYMBOLS, NUMBERS, NUMBERS
)


@given(st.lists(st.text() | NEAR_STEPS, max_size=6))
def test_text_that_never_reads_the_table_is_wrong_throughout(steps):
    errors = check_steps(QUICK, steps)
    assert len(errors) == len(steps)
    assert all(errors)


def test_a_problem_from_elsewhere_is_refused():
    with pytest.raises(UserError, match="'q1' has no exact step truth"):
        check_steps(Problem("q1", Query("How many?"), Reference("3")), ["Answer: 3"])
