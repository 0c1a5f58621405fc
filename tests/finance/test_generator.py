import json
import os
import re
import subprocess
import sys
from collections import Counter
from fractions import Fraction

import pytest
from pydantic import ValidationError

from rlprm.errors import UserError
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.tasks.finance import FinanceSettings, check_steps, generate_problems
from rlprm.tasks.finance.case import load_catalogue

FORMULAS = {name: each for name, each in load_catalogue("finance").formulas.items() if not each.is_statement}
CORE = [
    "quick_ratio", "cash_ratio", "working_capital_turnover", "capital_turnover", "debt_to_equity", "equity_multiplier",
    "net_debt", "operating_income", "interest_coverage", "earnings_per_share", "book_value_per_share",
    "free_cash_flow_per_share",
]  # fmt: skip
SPLITS = ("train", "validation", "eval")

# Written without the catalogue. `now` and `before` are the columns of the asked year and of the year before.
TEXTBOOK = {
    "quick_ratio": lambda now, before: (now["Current assets"] - now["Inventory"]) / now["Current liabilities"],
    "debt_to_equity": lambda now, before: (
        (now["Short-term debt"] + now["Long-term debt"]) / (now["Total assets"] - now["Total liabilities"])
    ),
    "interest_coverage": lambda now, before: (
        (now["Revenue"] - now["Cost of sales"] - now["Operating expenses"]) / now["Interest expense"]
    ),
    "earnings_per_share": lambda now, before: (now["Net income"] - now["Preferred dividends"]) / now["Shares"],
    "net_debt_to_ebitda": lambda now, before: (
        (now["Short-term debt"] + now["Long-term debt"] - now["Cash"])
        / (now["Revenue"] - now["Cost of sales"] - now["Operating expenses"] + now["Depreciation"])
    ),
    "revenue_growth": lambda now, before: now["Revenue"] / before["Revenue"] - 1,
    "inventory_turnover": lambda now, before: 2 * now["Cost of sales"] / (now["Inventory"] + before["Inventory"]),
    "cet1_surplus_after_buffer": lambda now, before: now["CET1 capital"] - now["Risk-weighted assets"] * 7 / 100,
    "regulation_t_call": lambda now, before: now["Stock purchase"] / 2 - now["Cash deposited"],
    "owner_cash": lambda now, before: (
        sum(now[row] for row in ("Base rent", "Service charges", "Parking fees", "Subsidies"))
        - sum(now[row] for row in ("Vacancies", "Repairs", "Utilities", "Mortgage payments"))
    ),
}


def columns_of(problem):
    header, *rows = (line.split(" | ") for line in problem.query.context.splitlines())
    return {int(year): {row[0]: Fraction(row[at]) for row in rows} for at, year in enumerate(header) if at}


def asked_year(problem):
    return int(re.search(r"\d{4}", problem.query.question)[0])


@pytest.mark.parametrize(("figures", "tolerance"), [("small", 0), ("realistic", Fraction(1, 2000))])
def test_answers_follow_from_the_question_and_table_by_textbook_formulas(figures, tolerance):
    settings = FinanceSettings(formulas=list(TEXTBOOK), max_steps=10, years=3, figures=figures)
    for problem in generate_problems(settings, "train", 180):
        columns, year = columns_of(problem), asked_year(problem)
        expected = TEXTBOOK[problem.columns["formula"]](columns[year], columns.get(year - 1))
        assert abs(Fraction(problem.reference.answer) - expected) <= tolerance
        assert ("3 decimals" in problem.query.question) == (figures == "realistic")


def test_steps_name_years_only_when_the_formula_spans_them():
    settings = FinanceSettings(formulas=["quick_ratio", "revenue_growth"])
    quick, growth = generate_problems(settings, "train", 2)

    now = columns_of(quick)[asked_year(quick)]
    assets, inventory, liabilities = now["Current assets"], now["Inventory"], now["Current liabilities"]
    assert quick.reference.steps == (
        f"Quick assets = current assets - inventory = {assets} - {inventory} = {assets - inventory}",
        f"Quick ratio = quick assets / current liabilities = {assets - inventory} / {liabilities}"
        f" = {quick.reference.answer}",
    )
    year = asked_year(growth)
    assert growth.reference.steps[0].startswith(f"Revenue change = revenue {year} - revenue {year - 1} = ")


def test_small_figures_are_round_and_a_needed_one_is_unique_in_its_row_and_column():
    for problem in generate_problems(FinanceSettings(years=4, distractor_rows=8), "train", 4 * len(FORMULAS)):
        columns = columns_of(problem)
        for operand in FORMULAS[problem.columns["formula"]].inputs:
            row = operand.name[0].upper() + operand.name[1:]
            column = columns[asked_year(problem) - operand.lag]
            assert list(column.values()).count(column[row]) == 1
            assert [other[row] for other in columns.values()].count(column[row]) == 1
        for step in problem.reference.steps:
            result = step.rpartition(" = ")[2]
            assert Fraction(result) > 0
            assert len(result.replace(".", "").strip("0")) <= 2


@pytest.mark.parametrize("formulas", [CORE, None])
def test_guessing_a_constant_does_badly(formulas):
    problems = generate_problems(FinanceSettings(formulas=formulas), "eval", 600)
    assert max(Counter(problem.reference.answer for problem in problems).values()) < 0.16 * len(problems)


def test_realistic_tables_have_three_to_six_digits_and_parts_below_their_totals():
    parts = {"Inventory": "Current assets", "Current assets": "Total assets", "Net income": "Revenue"}
    compared = set()
    for problem in generate_problems(FinanceSettings(figures="realistic", years=4, distractor_rows=8), "train", 300):
        for column in columns_of(problem).values():
            assert all(100 <= figure < 1_000_000 for figure in column.values())
            for part, total in parts.items():
                if part in column and total in column:
                    assert column[part] < column[total]
                    compared.add(part)
    assert compared == set(parts)


@pytest.mark.parametrize("distractors", [0, 8])
def test_tables_have_the_rows_and_columns_asked_for(distractors):
    settings = FinanceSettings(years=3, distractor_rows=distractors, asked_year="latest")
    for problem in generate_problems(settings, "train", len(FORMULAS)):
        columns = columns_of(problem)
        needed = {operand.name for operand in FORMULAS[problem.columns["formula"]].inputs}
        assert list(columns) == [asked_year(problem) - lag for lag in (2, 1, 0)]
        assert len(columns[asked_year(problem)]) == len(needed) + distractors


@pytest.mark.parametrize(("shuffle", "orders"), [(False, 1), (True, 6)])
def test_rows_are_shuffled_on_request(shuffle, orders):
    settings = FinanceSettings(formulas=["quick_ratio"], distractor_rows=0, shuffle_rows=shuffle)
    assert len({tuple(each.reference.truth["items"]) for each in generate_problems(settings, "train", 60)}) == orders


def test_formulas_take_turns_and_cover_every_length():
    problems = generate_problems(FinanceSettings(), "train", 2 * len(FORMULAS))
    assert len(FORMULAS) >= 36
    assert Counter(problem.columns["formula"] for problem in problems) == dict.fromkeys(FORMULAS, 2)
    assert {problem.columns["step_count"] for problem in problems} == {2, 3, 4, 5, 6}
    assert len({problem.id for problem in problems}) == len(problems)


@pytest.mark.parametrize("figures", ["digits", "small", "realistic"])
def test_statements_have_up_to_ten_right_steps_and_no_likely_answer(figures):
    problems = generate_problems(FinanceSettings(min_steps=7, max_steps=10, figures=figures), "train", 200)
    assert {problem.columns["step_count"] for problem in problems} == {7, 8, 9, 10}
    assert not any(error for problem in problems for error in check_steps(problem, problem.reference.solution))
    assert max(Counter(problem.reference.answer for problem in problems).values()) < 0.2 * len(problems)
    by_id = {problem.id: problem for problem in problems}
    for item in corrupted_traces(problems, 100, seed=0):
        assert tuple(check_steps(by_id[item.about["problem"]], item.trace.steps)) == item.errors


def test_step_limits_and_a_single_year_narrow_the_formulas():
    problems = generate_problems(FinanceSettings(min_steps=3, max_steps=4, years=1), "train", 60)
    assert {len(problem.reference.steps) for problem in problems} == {3, 4}
    assert "inventory_turnover" not in {problem.columns["formula"] for problem in problems}


def test_a_shorter_list_is_a_prefix_and_the_seed_matters():
    settings = FinanceSettings()
    longer = generate_problems(settings, "eval", 30, seed=4)
    assert generate_problems(settings, "eval", 7, seed=4) == longer[:7]
    assert generate_problems(settings, "eval", 1, seed=5)[0].query != longer[0].query


def test_another_process_generates_the_same_problems():
    script = (
        "from rlprm.tasks.finance import *; print(generate_problems(FinanceSettings(hold_out='formulas'), 'eval', 9))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True).stdout
    assert printed.decode().strip() == repr(generate_problems(FinanceSettings(hold_out="formulas"), "eval", 9))


def test_splits_share_no_problem_even_when_there_are_few_to_draw():
    settings = FinanceSettings(formulas=["equity_multiplier"], years=1, distractor_rows=0, shuffle_rows=False)
    texts = [
        {(each.query.question, each.query.context) for each in generate_problems(settings, split, 400, seed)}
        for seed, split in enumerate(SPLITS)
    ]
    assert all(len(each) < 400 for each in texts), "repeats within a split show that collisions were likely"
    assert len(set.union(*texts)) == sum(map(len, texts))


@pytest.mark.parametrize(("hold_out", "column", "total"), [("wordings", "wording", 12), ("formulas", "formula", 12)])
def test_each_split_has_its_own_wordings_or_formulas(hold_out, column, total):
    settings = FinanceSettings(formulas=CORE, hold_out=hold_out)
    seen = [{problem.columns[column] for problem in generate_problems(settings, split, 100)} for split in SPLITS]
    assert len(set.union(*seen)) == sum(map(len, seen)) == total


def test_a_held_out_formula_is_no_step_of_a_training_problem():
    settings = FinanceSettings(hold_out="formulas")
    train, validation, evaluation = (generate_problems(settings, split, len(FORMULAS)) for split in SPLITS)
    trained = {step.partition(" = ")[0] for problem in train for step in problem.reference.steps}
    assert not trained & {problem.reference.steps[-1].partition(" = ")[0] for problem in validation + evaluation}


def test_truth_is_json():
    [problem] = generate_problems(FinanceSettings(), "train", 1)
    assert json.loads(json.dumps(problem.reference.truth)) == problem.reference.truth


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"formulas": ["quik_ratio"]}, "Did you mean 'quick_ratio'"),
        ({"formulas": ["revenue_growth"], "years": 1}, "compares two years"),
        ({"formulas": ["quick_ratio", "cash_surplus"]}, "has 8 steps"),
        ({"formulas": []}, "No chosen formula"),
        ({"min_steps": 4, "max_steps": 3}, "from 4 to 3 steps"),
        ({"formulas": CORE[:2], "hold_out": "formulas"}, "at least three"),
    ],
)
def test_settings_that_leave_nothing_to_ask_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        FinanceSettings(**settings)


def test_an_unknown_split_is_refused():
    with pytest.raises(UserError, match="no split 'test'"):
        generate_problems(FinanceSettings(), "test", 1)


def test_digit_problems_have_single_digits_and_exact_steps():
    problems = generate_problems(FinanceSettings(figures="digits", years=4, distractor_rows=8), "train", 200)
    assert len({problem.columns["formula"] for problem in problems}) >= 12
    for problem in problems:
        assert all(1 <= figure <= 9 for row in problem.reference.truth["figures"] for figure in row)
        for step in problem.reference.steps:
            left, symbol, right, _, result = step.split()[-5:]
            a, b = Fraction(left), Fraction(right)
            assert {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[symbol] == Fraction(result)
    with pytest.raises(ValueError, match="no exact problems in single digits"):
        FinanceSettings(figures="digits", formulas=["cet1_surplus"])
