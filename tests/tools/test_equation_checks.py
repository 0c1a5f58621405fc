from random import Random

import pytest

from rlprm import read_problems
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.tools.calculator import check_equations
from rlprm.types import Query


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("Equity = assets - debts = 80 - 50 = 30", "80 - 50 = 30 is right."),
        ("So 2 + 3 * 4 = 20 and 1 / 3 = 0.33", "2 + 3 * 4 is 14, not 20. 1 / 3 = 0.33 is right."),
        ("(640 - 500) / 500 * 100 = 29%", "(640 - 500) / 500 * 100 is 28, not 29%."),
        ("140 / 500 = 29%", "140 / 500 is 28, not 29%."),
        ("(9 - 5) / 2 = 6 / 2 = 3", "(9 - 5) / 2 is 2, not 6 / 2. 6 / 2 = 3 is right."),
        ("10 / 3 = 3", "10 / 3 is 3.33, not 3."),
        ("140 / 968 = 14.5%", "140 / 968 is 14.46, which rounds to 14.5%."),
        ("1 / 0 = 1", "1 / 0 cannot be calculated."),
        ("Answer: 3", None),
    ],
)
def test_the_calculators_note(step, said):
    evidence = Retriever([], EvidenceSettings(calculator=True)).evidence(Query("q"), step)
    assert [passage.text for passage in evidence] == ([f"Calculator: {said}"] if said else [])


@pytest.mark.parametrize(
    ("step", "right"),
    [
        ("(640 - 500) / 500 * 100 = {}", 28),
        ("10% * 200 + 5 = {}", 25),
        ("(-17 - -5) / 3 = {}", -4),
        ("The change is -17 - (-5) = {} million.", -12),
        ("2 ^ 3 * 4 + 2**2 = {}", 36),
        ("12.5% - 9.5% = {} points", 3),
        ("5 + (11) + 30 = {}", 24),
        ("- **Cost**: $1,200 x 2 = **${}**", 2400),
        ("1. 3(4 + 1) = {} (in all)", 15),
        ("6 / 1/4 = {} quarters", 24),
        ("max(3, 9) - sqrt(4) = {}", 7),
        ("Growth:\n$$\n\\frac{{640 - 500}}{{500}} \\times 100\n= {}\\%\n$$", 28),
    ],
)
def test_a_whole_expression_is_checked(step, right):
    (good,), (bad,) = check_equations(step.format(right)), check_equations(step.format(right + 2))
    assert good.endswith("is right.") and ", not " in bad


@pytest.mark.parametrize(
    "step",
    [
        "x + 3 * 2 = 10",
        "5 apples - 1 * 2 = 3",
        "20% of 50 + 10 = 20",
        "3 times 4 + 2 = 14",
        "1 1/2 * 4 = 6",
        "2 * 3 = 2 + x",
        "1.2 million + 300 * 2 = 1,200,600",
        "500,000 * 3 = 1.5 million",
        "0.25 * 2 = 50 cents",
        "Growth 2018-2019 = 28%",
        "Sales in 2018/19 = 640",
        "2 + 3 = 5 * 2 = 10",
        "17 / 5 = 3 with a remainder of 2",
        "5 + 4 = 2 (mod 7)",
        "2 / 3 = 0.66",
        "3:30 + 1 = 4:30",
        "200 - 15% = 170",
        "4.5% - 4.25% = 25 basis points",
        "500 * 2 = 1 kg",
        "90 / 60 = 1 hour 30 minutes",
        "Average of 2018 + 2019 = 570",
    ],
)
def test_a_right_step_that_is_not_plain_arithmetic_is_not_called_wrong(step):
    assert all(said.endswith("is right.") for said in check_equations(step))


def test_random_expressions_agree_with_python():
    rng = Random(0)

    def expression(depth):
        if not depth:
            return str(rng.choice([-1, 1]) * rng.randint(1, 40))
        text = f"{expression(rng.randrange(depth))} {rng.choice('+-*/')} {expression(depth - 1)}"
        return rng.choice([text, f"({text})"])

    for text in (expression(2) for _ in range(200)):
        value = eval(text)
        assert list(check_equations(f"Total = {text} = {value:.2f}")) == [f"{text} = {value:.2f} is right."]


def flagged(file):
    steps = [step for problem in read_problems(str(file)) for step in problem.reference.steps]
    notes = [" ".join(check_equations(step)) for step in steps]
    assert sum(map(bool, notes)) > 0.7 * len(steps)
    return [note for note in notes if ", not " in note or "cannot" in note]


@pytest.mark.parametrize("files", ["finqa/[dt]*.json", "tatqa/*.json", "convfinqa/*.json"])
def test_no_gold_step_on_a_report_is_called_wrong(public_data, files):
    assert {note for file in public_data.glob(files) for note in flagged(file)} == set()


def test_of_gsm8ks_gold_steps_only_its_two_misprints_are_called_wrong(public_data):
    assert len(flagged(public_data / "gsm8k" / "test.jsonl")) == 2
