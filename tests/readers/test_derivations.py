import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm.tasks.answers import grade
from rlprm.tasks.readers import read_problems
from rlprm.tasks.readers.derivations import derivation_steps, program_steps

TABLE = [["", "2021", "2022", "2023"], ["clay , net ( a )", "$ 10", "-4 ( 4 )", "6"]]


@pytest.mark.parametrize(
    ("program", "answer", "steps"),
    [
        ("divide(1, 7)", "0.14286", ["1 / 7 = 0.14286"]),
        ("divide(1, 7), multiply(#0, const_100)", "14.28571", ["1 / 7 = 0.1428571", "0.1428571 * 100 = 14.28571"]),
        ("multiply(80, 5%), multiply(#0, const_m1)", "-4", ["80 * 0.05 = 4", "4 * -1 = -4"]),
        ("exp(1.1, 2), greater(#0, 2)", "no", ["1.1 ^ 2 = 1.21", "1.21 > 2 = no"]),
        ("table_average(clay , net ( a ), none)", "4", ["10 + -4 = 6", "6 + 6 = 12", "12 / 3 = 4"]),
        ("table_min(clay , net ( a ), none)", "-4", ["min(10, -4, 6) = -4"]),
        ("add(1, 2)", "4", []),
        ("divide(1, 0)", "0", []),
        ("add(#3, 1)", "1", []),
        ("table_sum(sand, none)", "12", []),
        ("exp(99, 99999999)", "1", []),
    ],
)
def test_finqa_programs(program, answer, steps):
    assert list(program_steps(program, TABLE, answer)) == steps


@pytest.mark.parametrize(
    ("derivation", "answer", "is_percent", "steps"),
    [
        ("[$1,200 + 300] / 2", "750", False, ["1200 + 300 = 1500", "1500 / 2 = 750"]),
        ("1/8", "12.5", True, ["1 / 8 = 0.125", "0.125 * 100 = 12.5"]),
        ("1/8 * 100", "12.5", True, ["1 / 8 = 0.125", "0.125 * 100 = 12.5"]),
        ("9.5% - 7%", "2.5", True, ["9.5 - 7 = 2.5"]),
        ("(9.5% - 7%) * 100", "2.5", True, ["0.095 - 0.07 = 0.025", "0.025 * 100 = 2.5"]),
        ("20 + (8)", "12", False, ["20 + -8 = 12"]),
        ("20 + (8)", "28", False, ["20 + 8 = 28"]),
        ("-(2 + 4)", "-6", False, ["2 + 4 = 6", "6 * -1 = -6"]),
        ("1/8", "12.5", False, []),
        ("1/8", "12.6", True, []),
        ("len('ab') + 1", "3", False, []),
    ],
)
def test_tatqa_derivations(derivation, answer, is_percent, steps):
    assert list(derivation_steps(derivation, answer, is_percent=is_percent)) == steps


@given(st.integers(-9999, 9999), st.integers(1, 9999))
def test_a_percentage_change_is_always_recovered(new, old):
    answer = round((new - old) / old * 100, 2)
    steps = derivation_steps(f"({new:,} - ${old:,}) / {old:,}", str(answer), is_percent=True)
    assert steps[0] == f"{new} - {old} = {new - old}"
    assert float(steps[-1].partition(" = ")[2]) == pytest.approx(answer, abs=0.00501, rel=1e-6)


@given(st.text("0127.,%$()[]+-*/^ ", max_size=12))
def test_any_derivation_gives_no_steps_or_steps_that_reach_the_answer(derivation):
    steps = derivation_steps(derivation, "2", is_percent=True)
    assert not steps or abs(float(steps[-1].partition(" = ")[2])) == pytest.approx(2, abs=0.005)


def test_a_rounded_tatqa_gold_accepts_what_it_was_rounded_from(tmp_path):
    question = {"question": "What is the ratio?", "answer": 0.03, "derivation": "3 / 95", "answer_type": "arithmetic"}
    path = tmp_path / "tatqa.json"
    path.write_text(json.dumps([{"table": {"table": TABLE}, "paragraphs": [], "questions": [question]}]))
    [problem] = read_problems(path)
    golds = (problem.reference.answer, *problem.reference.aliases)
    answers = ["0.03", "0.03158", "0.031579", "3.16%", "0.034"]
    assert [answer for answer in answers if any(grade(answer, gold).correct for gold in golds)] == answers[:-1]
