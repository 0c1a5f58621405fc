"""What the question settles: signs, percentages and order."""

import json

import pytest

from rlprm.files.records import read_records
from rlprm.rewards.outcome import OutcomeReward
from rlprm.tasks.answers import grade
from rlprm.tasks.readers.formats import read_convfinqa_pot
from rlprm.types import Problem, Query, Reference, Rollout

CHANGE = "What was the change in revenue from 2018 to 2019?"
FALLS = [
    "It decreased from 2018 to 2019 by 5%",
    "a decline in revenue of 5%",
    "Revenue was down 5% compared to 2018",
    "a 5% reduction",
    "a 5% year-over-year decline",
    "5% lower than in 2018",
    "It fell from $640 million to $608 million, by 5%",
    "5% (a decrease)",
    "5%, which is a decline",
    "Decrease = 32 / 640 = 5%",
    r"It fell by $\boxed{5\%}$",
]


def right_golds(answer, golds, question=""):
    return [gold for gold in golds if grade(f"Answer: {answer}", gold, question=question).correct]


@pytest.mark.parametrize("answer", FALLS)
@pytest.mark.parametrize(
    ("question", "gold"),
    [
        ("", "-5%"),
        (CHANGE, "-5%"),
        ("What was the increase / (decrease) in revenue?", "-5%"),
        ("Costs fell last year. What was the change in revenue?", "-5%"),
        ("How large was the fall in revenue?", "5%"),
        ("By what percentage did revenue decrease? Round it.", "5%"),
    ],
)
def test_a_fall_is_negative_unless_its_size_is_asked_for(answer, question, gold):
    assert right_golds(answer, ["5%", "-5%"], question) == [gold]


@pytest.mark.parametrize(
    ("answer", "question", "gold"),
    [
        ("a loss of $5 million", "", "-5 million"),
        ("$5 million loss", "What was the profit?", "-5 million"),
        ("a $5 million net loss", "What was net income (loss)?", "-5 million"),
        ("It lost $5 million in 2019", "What was the profit or loss?", "-5 million"),
        ("a deficit of 5 million", "What was the balance?", "-5 million"),
        ("a loss of $5 million", "What was the net loss?", "5 million"),
        ("a profit of $5 million", "How much did it lose?", "-5 million"),
        ("an increase of $5 million", "How much did costs fall?", "-5 million"),
        ("The loss increased by $5 million", "What was the change in the loss?", "5 million"),
        ("Costs fell to $5 million", CHANGE, "5 million"),
        ("After the drop, costs were $5 million", "What were costs?", "5 million"),
        ("a decrease of -5 million", CHANGE, "-5 million"),
    ],
)
def test_words_give_a_number_its_sign(answer, question, gold):
    assert right_golds(answer, ["5 million", "-5 million"], question) == [gold]


@pytest.mark.parametrize(
    ("gold", "question", "right"),
    [
        ("2.04", "", "204%"),
        ("2.04", "What is the ratio of debt to equity?", "204%"),
        ("2.04", "What percentage of sales is tax?", "2.04%"),
        ("50", "Of 8 cats, 4 are grey. What percent are grey?", "50%"),
        ("50", "", "50%"),
        *(("2.5", f"What was the {name}?", "2.5%") for name in ["market share", "yield", "ROE", "payout ratio"]),
        *(("2.5", f"What was the {name}?", "250%") for name in ["share price", "dividend per share", "quick ratio"]),
        ("50", "Half, or 50%, of 100 cats are grey. How many are grey?", "5000%"),
        ("0.5", "What percentage of sales is tax?", "50%"),
    ],
)
def test_a_bare_gold_has_one_reading_as_a_percentage(gold, question, right):
    answers = [f"{gold}%", f"{float(gold) * 100:g}%", gold]
    assert [answer for answer in answers if grade(answer, gold, question=question).correct] == [right, gold]


@pytest.mark.parametrize("question", ["What was it in 2018 and 2019, respectively?", "What are the respective rates?"])
@pytest.mark.parametrize("form", ["{} and {}", "{} and {}, respectively", "{}, {} respectively."])
def test_respectively_fixes_the_order(question, form):
    golds = [("12", "15"), ("15", "12")]
    assert right_golds(form.format(12, 15), golds, question) == golds[:1]


def test_order_is_otherwise_free():
    assert grade("Answer: 15 and 12", ("12", "15"), question="Which two ages are listed?").correct
    assert not grade("Answer: 15 and 12, respectively", ("12", "15")).correct


def test_repeating_the_question_earns_nothing():
    question = "Ann has 5 pears. She buys as many as she eats. How many has she now?"
    assert not grade("Ann has 5 pears.", "5", question=question).correct
    assert grade("Ann now has 5 pears.", "5", question=question).correct


@pytest.mark.parametrize(
    ("program", "value", "question", "gold"),
    [
        ("x0 = 608 - 200; ans = x0 / 200", 2.04, "what is the percent change?", "204%"),
        ("ans = 408 / 200", 2.04, "what is the ratio of the two rates?", "2.04"),
        ("x0 = 51 / 2500; ans = x0 * 100", 2.04, "what is that times 100?", "2.04%"),
        ("x0 = 2 + 2.08; ans = x0 / 2", 2.04, "what is the average rate?", "2.04"),
    ],
)
def test_convfinqa_writes_the_percent_sign_that_its_program_implies(tmp_path, program, value, question, gold):
    path = tmp_path / "turns.jsonl"
    path.write_text(json.dumps({"questions": [question], "programs": [program], "answer": value, "table": "a | 1"}))
    [problem] = read_convfinqa_pot(*read_records(path), "turn")
    assert problem.reference.answer == gold


def test_the_outcome_reward_reads_the_question():
    problem = Problem("p", Query("How large was the fall?"), Reference("5%"))
    assert OutcomeReward().grade(problem, Rollout((), "It fell by 5%.")).correct
