from decimal import Decimal
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from rlprm.tasks.answers import grade
from rlprm.tasks.answers.quantities import parse_quantity

amounts = st.builds(lambda digits, places: Decimal(digits).scaleb(-places), st.integers(1, 10**12), st.integers(0, 6))
scales = st.sampled_from([("", 1), ("%", Fraction(1, 100)), (" thousand", 10**3), (" million", 10**6), ("bn", 10**9)])
signs = st.sampled_from([("{}", 1), ("${}", 1), ("+{}", 1), ("-{}", -1), ("-${}", -1), ("({})", -1), ("$({})", -1)])


@given(amounts, st.sampled_from(["f", ",f"]), signs, scales)
def test_reads_back_a_formatted_number(amount, style, sign, scale):
    (template, direction), (suffix, factor) = sign, scale
    quantity = parse_quantity(template.format(format(amount, style)) + suffix)
    assert quantity.value == direction * Fraction(amount) * factor
    assert quantity.last_place == Fraction(10) ** amount.as_tuple().exponent


@given(st.floats(1e-30, 1e30))
def test_reads_back_a_python_float(number):
    assert float(parse_quantity(repr(number)).value) == number


@given(st.integers(-(10**15), 10**15), st.integers(-3, 3))
def test_whole_numbers_match_only_themselves(gold, offset):
    assert grade(f"{gold + offset:,}", str(gold)).correct == (offset == 0)


@given(amounts, st.sampled_from([-1, 10, 100, 1000, Decimal("0.01")]))
def test_sign_and_scale_errors_never_match(gold, factor):
    assert not grade(f"{gold * factor:f}", f"{gold:f}").correct


@given(st.text("012345689.,-+()$%/e^x kmg°\\{}"))
def test_text_without_a_seven_never_matches_a_gold_of_sevens(text):
    assert not grade(f"Answer: {text}", "7777.77 mg").correct
