import subprocess
import sys

import pytest

from rlprm.tasks.answers import CheckerSettings, grade

SAME = [
    ("1.2 million", "1200000"),
    ("1,200,000", "1.2 million"),
    ("$1.2M", "1,200 thousand"),
    ("5bn", "5,000 million"),
    ("4.58 million", "4575515.0"),
    ("1.2e6", "1200000"),
    (r"$1.2 \times 10^{6}$", "1200000"),
    ("14.46%", "0.14464"),
    ("14.5 percent", "0.14464"),
    (r"$14.46\%$", "0.14464"),
    ("14.464%", "14.46%"),
    ("1.3%", "0.01266"),
    ("0.125", "12.5%"),
    ("12.5", "12.5%"),
    ("50%", "50"),
    ("25 basis points", "0.25%"),
    ("0.5 g", "500 mg"),
    ("250 mcg", "0.25 mg"),
    ("1.2 g/L", "120 mg/dL"),
    ("5 mg per kg", "5 mg/kg"),
    ("18 months", "1.5 years"),
    ("98.6 °F", "37 °C"),
    ("500", "500 mg"),
    ("18 eggs", "18"),
    ("5 dollars", "$5"),
    ("USD 5", "$5"),
    ("50 cents", "$0.50"),
    ("$2.41 per share", "$2.41"),
    (r"\$1{,}250", "1250"),
    ("(1,234)", "-1234"),
    ("$(1.5) million", "-1500000"),
    ("($1.5 million)", "-1.5 million"),
    ("(12)%", "-0.12"),
    ("\N{MINUS SIGN}7", "-7"),
    ("-$7", "-7"),
    ("3/4", "0.75"),
    ("1 1/2", "1.5"),
    (r"-\frac{1}{3}", "-0.33333"),
    ("0.667", r"\frac{2}{3}"),
    ("2.5x", "2.5"),
    ("2.5:1", "2.5"),
    ("2.5 times", "2.49662"),
    ("three", "3"),
    ("approximately 18.00", "18"),
    ("25% (0.25)", "0.25"),
    ("Revenue grew by 14.46%.", "0.14464"),
    ("Revenue grew by 14.46% from 2018 to 2019.", "0.14464"),
    ("In 2019, the year-end balance was $3 million.", "3 million"),
    ("It peaked in 2019.", "2019"),
    ("Costs decreased by 5%.", "-0.05"),
    ("Costs fell to $5.", "5"),
    ("She has three pears.", "3"),
    ("14.46%, rounded to 2 decimal places", "0.14464"),
    ("½", "0.5"),
    ("5 (in millions)", "5 million"),
    ("-1¾", "-1.75"),
    ("1.2 \N{MULTIPLICATION SIGN} 10⁻³", "0.0012"),
    ("\N{FULLWIDTH DIGIT ONE}\N{FULLWIDTH DIGIT TWO}", "12"),
    ("1\N{NARROW NO-BREAK SPACE}250", "1250"),
    ("5 m²", "5 m^2"),
    ("9.33333%", "9.33%"),
    ("-12.1393%", "-12.14%"),
    ("14.46405%", "0.14464"),
    ("0.14462", "0.14"),
    ("4967.03372", "4967.03%"),
    ("12.5%", "12.5"),
    ("0.3148%", "0.31%"),
    ("2.52", "2.5"),
    ("2.497", "2.5"),
    ("14.46", "14.5"),
    ("4.58%", "4.6%"),
]
DIFFERENT = [
    ("x + 18", "18"),
    ("n - 18", "-18"),
    ("5 billion", "5 million"),
    ("5", "5 million"),
    ("5 million", "5"),
    ("5m", "5 million"),
    ("5 g", "5 mg"),
    ("5 mL", "5 mg"),
    ("5 mg/kg", "5 mg"),
    ("5 IU", "5 mEq"),
    ("37 °F", "37 °C"),
    ("5 euros", "$5"),
    ("£5", "€5"),
    ("5 cents", "$5"),
    ("5 kg", "$5"),
    ("5%", "$5"),
    ("14.46", "0.14464"),
    ("0.14464%", "0.14464"),
    ("0.125%", "12.5%"),
    ("1250%", "12.5%"),
    ("14%", "0.14464"),
    ("14.4%", "0.14464"),
    ("1.34%", "1.3%"),
    ("0.1", "0.1001"),
    ("1 million", "1000001"),
    ("0", "0.00001"),
    ("1001", "1000"),
    ("1000.4", "1000"),
    ("2018", "2019"),
    ("2.02 thousand", "2019"),
    ("2.02e3", "2019"),
    ("1,234", "(1,234)"),
    ("-7", "7"),
    ("Costs decreased by 5%.", "0.05"),
    ("1,2", "12"),
    ("1/0", "1"),
    ("5^2", "5"),
    ("5²", "5"),
    (r"5\pi", "5"),
    (r"\sqrt{5}", "5"),
    ("5 hundred thousand", "500"),
    ("twenty-five", "20"),
    ("9 - 4", "5"),
    ("0.15", "0.14"),
    ("0.146", "0.14"),
    ("0.54", "0.5"),
    ("0.054", "0.05"),
    ("0.046", "0.05"),
    ("2.54", "2.5"),
    ("18.004", "18"),
    ("0.004", "0"),
    ("Work one step per line.", "1"),
    ("Let me do this in two steps.", "2"),
    ("It is one of the largest.", "1"),
    ("Round it to 2 decimal places.", "2"),
]
HEDGES = [
    "5 or 6",
    "6 or 5",
    "5 or more",
    "5, 6",
    "5 six",
    "5-6",
    "4 to 5",
    "between 5 and 6",
    "5 ± 1",
    "±5",
    "> 5",
    "at least 5",
    "over 5",
    "less than 5",
    "not 5",
    "5 (6)",
    "5 (or 6)",
    "5 (about 6)",
    "5 (6 if leases count)",
    "5. It could also be 6",
    "5. Or maybe 6",
    "5\nor 6",
    "x = 6, x = 5",
    r"\boxed{5} or 6",
]


@pytest.mark.parametrize("template", ["{}", "Some working.\nAnswer: {}"])
class TestBareAndStated:
    @pytest.mark.parametrize(("answer", "gold"), SAME)
    def test_accepts_the_same_quantity(self, template, answer, gold):
        assert grade(template.format(answer), gold).correct

    @pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
    def test_rejects_a_different_quantity(self, template, answer, gold):
        assert not grade(template.format(answer), gold).correct

    @pytest.mark.parametrize("answer", HEDGES)
    def test_hedging_earns_nothing(self, template, answer):
        assert not grade(template.format(answer), "5").correct


@pytest.mark.parametrize(
    "response",
    [
        "Answer: 9 - 4 = 5",
        "Answer: 5 (rounded to two decimal places)",
        "Answer: 5 (9 - 4)",
        "Answer: 5 (9 less the 4 sold)",
        "Answer: 5, not 9",
        "Answer: 5 (see row 9 of the table).",
        "The answer is 5, because 9 - 4 leaves that.",
        r"Final Answer: The final answer is $\boxed{5}$. I hope it is correct.",
        r"Answer: \boxed{5 \text{ days}}",
    ],
)
def test_a_stated_answer_may_carry_its_working(response):
    assert grade(response, "5").correct
    assert not grade(response, "9").correct


def test_the_tolerance_bounds_rounding_and_never_excuses_a_wrong_digit():
    loose, exact = CheckerSettings(relative_tolerance=0.05), CheckerSettings(relative_tolerance=0)
    assert grade("14%", "0.14464", settings=loose).correct
    assert not grade("15%", "0.14464", settings=loose).correct
    assert grade("14.464%", "0.14464", settings=exact).correct
    assert not grade("14.46%", "0.14464", settings=exact).correct


def test_an_optional_scale_may_be_left_out_but_not_contradicted():
    settings = CheckerSettings(optional_scale=True)
    assert grade("$94 million", "94.0", settings=settings).correct
    assert grade("94", "94 million", settings=settings).correct
    assert grade("140.5", "140.5 million", settings=settings).correct
    assert not grade("94 billion", "94 million", settings=settings).correct
    assert not grade("0.5%", "0.5", settings=settings).correct


def test_numbers_need_no_heavy_import_or_worker():
    script = (
        "import subprocess, sys; subprocess.Popen = None\n"
        "from rlprm.tasks.answers import grade\n"
        "assert grade('$1.2 million', '1200000').correct and not grade('9^9^9^9', '1').correct\n"
        "assert not {'pint', 'sympy', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
