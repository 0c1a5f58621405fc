import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm import calculator, read_problems
from rlprm.tools.gold import gold_calls
from rlprm.types import GoldCall, Reference


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("2 + 3 * 4", "14"),
        ("-2 ^ 2", "-4"),
        ("2 ^ 3 ^ 2", "512"),
        ("0.1 + 0.2", "0.3"),
        ("($1,200.50 - 200.5) / [4]", "250"),
        ("15% \N{MULTIPLICATION SIGN} 007", "1.05"),
        ("2 / 3", "0.66667"),
        ("1 / 30000", "0.00003333"),
        ("max(1, sqrt(16), abs(-3))", "4"),
        ("5 - 5", "0"),
        ("3 > 2", "yes"),
        ("12345678901234567890 + 1", "12345678901234567891"),
    ],
)
def test_arithmetic_as_people_write_it(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("__import__('os')", "cannot read"),
        ("max(100,200)", "comma"),
        ("1 / 0", "division by zero"),
        ("9 ^ 9 ^ 9 ^ 9", "too large"),
        ("exp(10 ^ 30)", "too large"),
        ("ln(0)", "undefined"),
        ("0 ^ -1", "undefined"),
        ("sqrt(-1)", "undefined"),
        ("sqrt(1, 2)", "undefined"),
        ("1 + " * 100 + "1", "longer than"),
        ("(" * 300, "whole expression"),
        *((text, "whole expression") for text in ["", "3 4", "1, 2", "max", "1 < 2 < 3", "2(3)", "max(*1)", "()"]),
    ],
)
def test_everything_else_is_a_short_error(expression, message):
    with pytest.raises(ValueError, match=message):
        calculator(expression)


@given(
    st.lists(st.sampled_from([*"0129.,%$+-*/^()<> ", "max", "ln", "exp", "sqrt", "99999"]), max_size=14).map("".join)
)
def test_any_text_gives_a_plain_result_or_a_value_error(text):
    try:
        assert re.fullmatch(r"-?\d+(\.\d+)?|yes|no", calculator(text))
    except ValueError as error:
        assert len(str(error)) < 60


@given(st.integers(-9999, 9999), st.integers(1, 9999), st.integers(-99, 99))
def test_results_are_exact_to_five_decimals(a, b, c):
    assert abs(Fraction(calculator(f"{a} / {b} - {c}")) - (Fraction(a, b) - c)) <= Fraction(1, 200_000)


def test_gold_calls_are_the_true_calculations_of_the_steps():
    steps = ("Margin = profit / sales = 2 / 3 = 0.67", "Think.", "x = 5", "2 + 2 = 5", "3 > 2 = yes")
    assert gold_calls(Reference("1", steps)) == [
        GoldCall("calculator", "2 / 3", "0.66667", 0),
        GoldCall("calculator", "3 > 2", "yes", 4),
    ]


def test_it_reproduces_finqa_programs_and_gsm8k_marks(public_data):
    for problem in read_problems(str(public_data / "finqa" / "dev.json")):
        assert len(gold_calls(problem.reference)) == len(problem.reference.steps), problem.id
    marks = [call for p in read_problems(str(public_data / "gsm8k" / "test.jsonl")) for call in p.reference.calls]
    assert len(marks) > 3000
    for call in marks:
        assert float(calculator(call.argument)) == pytest.approx(float(Fraction(call.result)), rel=1e-3), call
