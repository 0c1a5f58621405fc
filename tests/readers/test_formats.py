import json
from pathlib import Path

import pytest

from rlprm.errors import UserError
from rlprm.tasks.readers import read_problems
from rlprm.tasks.readers.formats import clean_text
from rlprm.types import GoldCall, Reference

FIXTURES = Path(__file__).parents[1] / "fixtures"


def read(name):
    return read_problems(str(FIXTURES / name))


def first_record(name):
    return json.loads((FIXTURES / name).read_text(encoding="utf-8"))[0]


def read_rows(tmp_path, *rows):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return read_problems(str(path))


def test_finqa_has_its_executed_answer_and_a_clean_report():
    growth, comparison = read("finqa.json")
    assert growth.reference == Reference("0.28", ("640 - 500 = 140", "140 / 500 = 0.28"))
    assert comparison.reference == Reference("yes", ("640 > 500 = yes",))
    assert growth.columns == {"document": "KILN/2022/page_7.pdf", "filing": "KILN/2022"}
    assert growth.query.context.split("\n") == [
        "the company's kilns ran at 82% of capacity in 2019 .",
        "( in millions ) | 2022 | 2021",
        "tile sales | $ 640 | $ 500",
        "glaze losses | -17 | -",
        'we call this "firing time" .',
    ]


def test_flat_finqa_gives_the_same_problem(tmp_path):
    record = first_record("finqa.json")
    qa = record.pop("qa")
    del record["filename"]
    flat = {**record, "question": qa["question"], "program": qa["program"], "answer": qa["exe_ans"]}
    assert read_rows(tmp_path, flat) == read("finqa.json")[:1]


def test_finqa_never_falls_back_on_its_typed_answer(tmp_path):
    record = first_record("finqa.json")
    del record["qa"]["exe_ans"]
    with pytest.raises(UserError, match="line 1: 'exe_ans' is missing"):
        read_rows(tmp_path, record)


@pytest.mark.parametrize(
    "text", ["sales 2019 rose", "from 2013 to 2014", "2022 notes", "increase to 2014pension cost", "-17 ( 18 )", "201"]
)
def test_finqa_text_that_may_be_a_year_or_a_figure_is_left_alone(text):
    assert clean_text(text) == text


def test_tatqa_answers_carry_their_scale():
    problems = read("tatqa.json")
    assert [problem.reference.answer for problem in problems] == ["12.5%", "$1,350 thousand", ("Øyholm", "Tarn"), "2"]
    assert problems[0].reference.steps == ("1350 - 1200 = 150", "150 / 1200 = 0.125", "0.125 * 100 = 12.5")
    assert problems[0].columns["document"] == "ferry-table"
    assert problems[0].query.context.endswith(
        "\n | 2023 | 2022\nTicket revenue | $1,350 | $1,200\nFuel hedges | (45) | 30"
    )


@pytest.mark.parametrize(("span", "scale"), [("$3 million", "million"), ("8%", "percent")])
def test_a_tatqa_scale_is_not_said_twice(tmp_path, span, scale):
    record = first_record("tatqa.json")
    record["questions"][1].update(answer=[span], scale=scale)
    assert read_rows(tmp_path, record)[1].reference.answer == span


def test_a_bad_tatqa_question_is_located(tmp_path):
    record = first_record("tatqa.json")
    record["questions"][2]["scale"] = "milion"
    with pytest.raises(UserError, match=r"line 1, question 3: unknown scale 'milion'\. Did you mean 'million'"):
        read_rows(tmp_path, record)


def test_a_tatqa_paragraph_is_not_lost_to_a_misspelt_key(tmp_path):
    record = first_record("tatqa.json") | {"paragraphs": [{"txt": "Fares rose."}]}
    with pytest.raises(UserError, match="line 1: a paragraph has no 'text'"):
        read_rows(tmp_path, record)


def test_gsm8k_solutions_become_steps_and_a_value():
    pears, cold = read("gsm8k.jsonl")
    steps = ("She packs 40*30 = 1200 pears.", "She has 1200-150 = 1,050 left.")
    calls = (GoldCall("calculator", "40*30", "1200", 0), GoldCall("calculator", "1200-150", "1050", 1))
    assert pears.reference == Reference("1050", steps, calls=calls)
    assert (cold.id, cold.reference.answer) == ("gsm8k-2", "-5")


def test_plain_answers_stay_as_written():
    assert [problem.reference.answer for problem in read("plain.jsonl")] == ["25%", "B", "007", "0.00005"]


def test_repeated_ids_name_both_rows(tmp_path):
    row = {"id": 7, "question": "q", "answer": "a"}
    with pytest.raises(UserError, match=r"line 2: the id '7' is already used at .*line 1"):
        read_rows(tmp_path, row, row)


def test_an_empty_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="no problems found"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    ("program", "executed", "typed", "gold"),
    [
        ("divide(140, 500)", 0.28, "28%", "0.28"),
        ("divide(140, 500), multiply(#0, const_100)", 28.0, "28%", "28%"),
        ("subtract(12.5, 14)", -1.5, "1.5%", "-1.5%"),
        ("subtract(640, 512)", 128.0, "$ 128", "128"),
    ],
)
def test_a_finqa_gold_has_a_percent_sign_if_it_is_times_100(tmp_path, program, executed, typed, gold):
    qa = {"question": "how much?", "program": program, "exe_ans": executed, "answer": typed}
    (problem,) = read_rows(tmp_path, first_record("finqa.json") | {"qa": qa})
    assert problem.reference.answer == gold and problem.reference.steps
