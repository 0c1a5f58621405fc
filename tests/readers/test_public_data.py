import operator
import re

import pytest

from rlprm.tasks.readers import problem_from_row, problem_to_row, read_problems

NUMBER = r"-?\d+(?:\.\d+)?"
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "^": operator.pow}


def is_true(step):
    if match := re.fullmatch(rf"({NUMBER}) ([-+*/^]) ({NUMBER}) = ({NUMBER})", step):
        exact = OPERATORS[match[2]](float(match[1]), float(match[3]))
        return float(match[4]) == pytest.approx(exact, abs=0.51e-5, rel=1e-12)
    if match := re.fullmatch(rf"({NUMBER}) > ({NUMBER}) = (yes|no)", step):
        return (float(match[1]) > float(match[2])) == (match[3] == "yes")
    match = re.fullmatch(rf"(max|min)\((.+)\) = ({NUMBER})", step)
    return {"max": max, "min": min}[match[1]](map(float, match[2].split(", "))) == float(match[3])


@pytest.mark.parametrize(
    ("name", "count", "with_steps"),
    [
        ("finqa/train.json", 76, 76),
        ("finqa/dev.json", 370, 370),
        ("finqa/test.json", 406, 406),
        ("finqa/test_flat.json", 211, 211),
        ("tatqa/tatqa_dataset_dev.json", 1296, 560),
        ("tatqa/tatqa_dataset_test_gold.json", 1297, 544),
    ],
)
def test_finance_files_are_read_whole_with_true_steps(public_data, name, count, with_steps):
    problems = read_problems(str(public_data / name))
    assert len(problems) == count
    assert sum(bool(problem.reference.steps) for problem in problems) == with_steps
    assert [step for problem in problems for step in problem.reference.steps if not is_true(step)] == []
    assert [problem_from_row(problem_to_row(problem), "row") for problem in problems] == problems


def test_gsm8k_has_whole_answers_and_no_calculator_marks(public_data):
    problems = read_problems(str(public_data / "gsm8k/train.jsonl"))
    assert len(problems) == 5975
    assert all(re.fullmatch(r"-?\d+", problem.reference.answer) for problem in problems)
    assert not any("<<" in step for problem in problems for step in problem.reference.steps)
