import pytest

from rlprm.rollout.prompts import SYSTEM_PROMPT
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
        ("It is $\\boxed{7}$. Final Answer: The final answer is $7$. I hope it is correct.", "7"),
        ("The final answer is: \\[ \\boxed{7}. \\]", "7"),
        ("So $\\boxed{3 + 4} = \\boxed{7}$.", "7"),
        ("**Final Answer:**\n$$\n\\boxed{36}\n$$", "36"),
        ("Final answer:\n\\[\n36\n\\]", "36"),
        ("**Answer**\n```text\n36\n```", "36"),
        ("### Final Answer\n**B**", "B"),
        ("### ✅ Final Answer\r\n$$\r\n36\r\n$$", "36"),
        ("#### Final Answer:\n\nThe total is:\n\n**36**", "36"),
        ("Final Answer: The 3 boxes hold $\\boxed{36}$ eggs.", "36"),
        ("<answer>The answer is \\boxed{7}</answer>", "7"),
        ("So \\boxed{12}. Wait, I misread the table: it is \\boxed{14}", "14"),
        ("The sum is \\boxed{12}, so the mean is \\boxed{4}.", "4"),
        ("The sum is \\boxed{12}.\nAnswer: 4", "4"),
        ("Answer: 12\nThat left out a row.\nAnswer: 14", "14"),
        ("Answer: 12. Wait, that is the wrong year.\nAnswer: 14", "14"),
        ("The answer is 12. Actually, the answer is 14.", "14"),
        ("Answer: 12. No, it is \\boxed{14}", "14"),
        ("Answer: 12\nWait, let me check: 3 * 4 = 12.", "12"),
        ('Answer: 7\nWork one step per line, then end with "Answer: " and the answer.', "7"),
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
        "Answer: 6\n\\boxed{7}",
        "Answer: 6\nOr maybe:\nAnswer: 7",
        "It is \\boxed{6}. It could also be \\boxed{7}.",
        "It is \\boxed{6}. Alternatively, it is \\boxed{7}.",
        "$x = \\boxed{6}$ or $x = \\boxed{7}$",
        "It is \\boxed{6} if leases count, and \\boxed{7} if not.",
        "Answer: B\nWait, it is C.",
        "Answer: 6 or the answer is 7",
        "So \\boxed{12}. Wait, I misread the table: it is 14.",
    ],
)
def test_finds_nothing_without_one_finished_answer(response):
    assert extract_answer(response) is None


@pytest.mark.parametrize(
    "response",
    [
        "3 + 4 = 7",
        "Sum the rows.\n7",
        "Step 7: add the rows",
        "7. Add the rows",
        "There are 7 rows. Next we add them",
        "Use 7 steps.",
        "Let us start with row 7.",
    ],
)
def test_working_without_a_final_answer_earns_nothing(response):
    assert not grade(response, "7").correct


@pytest.mark.parametrize("echo", [SYSTEM_PROMPT, "Work one step per line.", "One step per line.", "Use 1 line a step."])
def test_echoing_the_instruction_earns_nothing(echo):
    assert not grade(echo, "1").correct


def test_a_closing_conclusion_needs_no_marker():
    working = "She has 3 pears and buys 4.\n3 + 4 = 7\n"
    assert grade(f"{working}Therefore, she has **7 pears**.", "7").correct
    assert not grade(f"{working}Therefore, she has 7 pears. Next we halve them.", "7").correct
    assert not grade(f"{working}Therefore, she has 7", "7").correct
    assert not grade(f"{working}Therefore, she has 6 or 7.", "7").correct


def test_spans_may_have_a_box_each():
    assert grade(r"They are \boxed{12} and \boxed{15}.", ("12", "15")).correct
    assert not grade(r"It is \boxed{12} or \boxed{15}.", ("12", "15")).correct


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
