import json

import pytest

from rlprm.cli.data import grade
from rlprm.errors import UserError

GOOD_ROW = {"answer": 0.14464, "response": "Answer: 14.46%"}


def write_rows(folder, rows):
    path = folder / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_prints_the_same_rows_with_correct(tmp_path, capsys):
    rows = [
        GOOD_ROW | {"id": "é"},
        {"answer": 0, "response": 0},
        {"answer": ["cash", "debt"], "response": "debt and cash"},
        {"answer": "B", "options": {"A": "cash", "B": "debt"}, "response": "debt"},
        {"answer": "5%", "question": "How far did it fall?", "response": "It fell by 5%."},
        {"answer": "5 g", "response": "5 mg", "correct": True},
        {"answer": "5", "response": ""},
    ]
    grade(write_rows(tmp_path, rows))
    verdicts = [True, True, True, True, True, False, False]
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert printed == [row | {"correct": verdict} for row, verdict in zip(rows, verdicts, strict=True)]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"response": "5"}, "'answer' is missing"),
        ({"answer": "5", "output": "5"}, "'response' is missing"),
        (GOOD_ROW | {"response": None}, "'response' is null"),
        (GOOD_ROW | {"answer": " "}, "'answer' is \" \""),
        (GOOD_ROW | {"answer": []}, "'answer' is"),
        (GOOD_ROW | {"answer": float("nan")}, "'answer' is NaN"),
        (GOOD_ROW | {"options": ["cash"]}, "'options' is"),
        (GOOD_ROW | {"question": ["why"]}, "'question' is"),
    ],
)
def test_a_bad_row_is_named_before_anything_is_printed(tmp_path, capsys, row, problem):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: {problem}"):
        grade(write_rows(tmp_path, [GOOD_ROW, row]))
    assert capsys.readouterr().out == ""
