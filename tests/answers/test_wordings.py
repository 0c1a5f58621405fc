"""Endings as chat models word them."""

import pytest

from rlprm.tasks.answers import grade

OPTIONS = {"A": "Heparin", "B": "Aspirin", "C": "Warfarin"}
CHANGE = "What was the change in revenue?"


def right_golds(response, golds, **arguments):
    return [gold for gold in golds if grade(f"Some working.\n{response}", gold, **arguments).correct]


@pytest.mark.parametrize(
    "response",
    [
        "Answer: 14 \N{WHITE HEAVY CHECK MARK}",
        "__Answer:__ 14",
        "### Step 4: Final Answer\n14",
        "Final Answer:\n\\begin{equation}\n14\n\\end{equation}",
        r"$$\text{Answer: } 14$$",
        "The correct answer would be 14.",
        "**So she has 14 apples.**",
        "Answer: 14 (2019)",
        "Answer: 14 as of December 31, 2019",
        "Answer: The 2019 total was 14.",
        "Answer: 14 drops per minute",
        r"\boxed{12}. Or rather, \boxed{14}.",
        r"It is \boxed{14}, not \boxed{12}.",
        "\\boxed{12}\nThat was a mistake. The answer is 14 apples in total.",
        "\\boxed{14}\nWait, let me check: 14 - 2 = 12. Correct.",
    ],
)
def test_one_answer_stands(response):
    assert right_golds(response, ["12", "14", "-14", "2019"]) == ["14"]


@pytest.mark.parametrize(
    "response",
    [
        r"It is \boxed{12} or perhaps \boxed{14}.",
        r"\boxed{12} or, counting leases, \boxed{14}",
        r"\boxed{12} vs \boxed{14}",
        r"\boxed{12} (gross), \boxed{14} (net)",
        r"If gross, \boxed{12}. If net, \boxed{14}.",
        "The answer is 12 or the answer is 14",
        "Answer: 14 (or 12)",
        "\\boxed{14}\nHmm, that's wrong. It should be 12.",
    ],
)
def test_no_answer_stands(response):
    assert right_golds(response, ["12", "14"]) == []


@pytest.mark.parametrize(
    ("response", "letters"),
    [
        ("**Correct option:** B", ["B"]),
        ("The best choice is: **B) Aspirin**", ["B"]),
        ("The answer is B. Many choose A, but that is incorrect.", ["B"]),
        ("Answer: B, but C is also correct.", []),
        ("Answer: B (or possibly A)", []),
        ("Answer: B. It might be C though.", []),
        ("Answer: B. On second thought, C.", []),
    ],
)
def test_choices(response, letters):
    assert right_golds(response, OPTIONS, options=OPTIONS) == letters


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("0.05 or 5%", "5%"),
        ("5%, i.e. 0.05", "5%"),
        ("Revenue rose 5%, from $600 million in 2018 to $630 million in 2019.", "5%"),
        ("up 5%, driven by a decline in returns", "5%"),
        ("It rose by 5% despite lower prices", "5%"),
        ("Revenue contracted 5%", "-5%"),
        ("Revenue slid 5% to $570 million", "-5%"),
        ("It was 5% below the prior year", "-5%"),
        ("It dropped by 5% between FY18 and FY19", "-5%"),
    ],
)
def test_changes(answer, gold):
    assert right_golds(f"Answer: {answer}", ["5%", "-5%"], question=CHANGE) == [gold]


@pytest.mark.parametrize(
    "response",
    ["There is 1 step per line.", "There are two steps.", "Multiply by 100.", "We need the revenue in 2019."],
)
def test_talk_of_the_work_is_no_answer(response):
    assert not any(grade(response, gold).correct for gold in ["1", "2", "100", "2019"])


@pytest.mark.parametrize("answer", ["2018: 12; 2019: 15", "15 in 2019 and 12 in 2018", "15 (2019) and 12 (2018)"])
def test_values_that_name_their_years_are_in_the_questions_order(answer):
    golds, question = [("12", "15"), ("15", "12")], "What were sales in 2018 and 2019, respectively?"
    assert right_golds(f"Answer: {answer}", golds, question=question) == golds[:1]


@pytest.mark.parametrize(
    "label", ["Answer =", "answer=", "**Answer** =", "Final answer =", "So the answer =", r"\text{Answer} ="]
)
@pytest.mark.parametrize(("answer", "golds"), [("36", ["36"]), ("40 - 4 = 36.", ["36"]), ("36 or 40", [])])
def test_an_equals_sign_marks_an_answer_as_a_colon_does(label, answer, golds):
    assert right_golds(f"{label} {answer}", ["36", "40", "4"]) == golds


def test_a_comparison_in_code_marks_no_answer():
    assert right_golds("\\boxed{36}\nassert answer == 40", ["36", "40"]) == ["36"]


@pytest.mark.parametrize("marked", ["Answer: {}", "The answer is {}.", r"\boxed{{{}}}"])
def test_a_marker_does_not_make_an_answer_of_the_instruction(marked):
    for echo in ("one step per line", "1 step per line", "Work 1 step per line", "One step at a time"):
        assert not grade(marked.format(echo), "1").correct
    for answer in ("one", "one step", "1 line", "1 step per second", "1 (one step per line)"):
        assert grade(marked.format(answer), "1").correct
