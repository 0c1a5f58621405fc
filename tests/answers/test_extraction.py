import pytest

from rlprm.tasks.answers import Grade, extract_answer, grade


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("Step 1: 9 - 4 = 5\nAnswer: 5", "5"),
        ("9 - 4 = 5. Answer: $5 million.", "$5 million"),
        ("**Final Answer:** 12.5%", "12.5%"),
        ("**Answer**: **12.5%**.", "12.5%"),
        ("Answer:\n\n42", "42"),
        ("Answer:\n- cash\n- debt", "cash; debt"),
        (r"So $x = \boxed{\frac{1}{\sqrt{2}}}$ here.", r"\frac{1}{\sqrt{2}}"),
        (r"It is $\boxed{1.2}$ million", "1.2 million"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        ("Adding them, the answer is 7.", "7"),
        ("The answer is the sum of both rows.\nAnswer: 7", "7"),
        ("3 + 4 = 7\n#### 7", "7"),
        ("#### Working\n3 + 4 = 7\nA: 7\n", "7"),
        ("<answer>\n7\n</answer>", "7"),
        ("A: 5 mg\nB: 10 mg\nAnswer: B", "B"),
        ("<think>Answer: 6</think>\nAnswer: 7", "7"),
        ("Answer: 6\n</think>Answer: 7", "7"),
        ("\\boxed{0.25}\nAnswer: 25%", "25%"),
        ("Answer: 7\nAnswer: 7", "7"),
    ],
)
def test_finds_the_stated_answer(response, answer):
    assert extract_answer(response) == answer


@pytest.mark.parametrize(
    "response",
    [
        "",
        "7",
        "3 + 4 = 7\nThat makes 7",
        "Answer:",
        "<think>Answer: 7",
        "<think>Answer: 7</think>",
        r"\boxed{7",
        "<answer>7",
        "#### Step 1\nAdd the rows",
        "Answer: 6\nAnswer: 7",
        r"\boxed{6} and then \boxed{7}",
        "The answer is 6.\nAnswer: 7",
        "#### 6\n#### 7",
        "Answer: 6. The answer is 7.",
    ],
)
def test_finds_nothing_without_one_finished_answer(response):
    assert extract_answer(response) is None


@pytest.mark.parametrize(
    "response",
    ["3 + 4 = 7", "Sum the rows.\n7", "Step 7: add the rows", "7. Add the rows", "There are 7 rows. Next we add them"],
)
def test_working_without_a_final_answer_earns_nothing(response):
    assert not grade(response, "7").correct


def test_a_worked_solution_serves_as_gold():
    assert grade("7", "3 + 4 = 7\n#### 7") == Grade(correct=True, answer="7", timed_out=False)
    assert grade("Answer: 4", "3 + 4 = 7\nA: 7") == Grade(correct=False, answer="4", timed_out=False)


@pytest.mark.parametrize(
    "unit",
    ["9", "9,", "(", "$", " ", "\n", "*", "#", "7 ", "\\boxed{", "\\boxed{8}", "Answer: ", "answer is ", "<answer>"],
)
@pytest.mark.parametrize("repeats", [200, 50_000])
def test_degenerate_text_is_wrong(unit, repeats):
    for gold in ["12", "B", "yes", "net sales", ("cash", "debt")]:
        assert not grade(f"Answer: {unit * repeats}x", gold).correct
