import json

import pytest

from rlprm import UserError, read_problems

MEDQA = {"question": "Which organ makes bile?", "options": {"A": "Lung", "B": 'Liver\n"'}, "answer": "Liver"}
TURNS = ["what were sales in 2023?", "and the rise from 2022?"]
PUBLISHED = {
    "id": "Single_ACME/2023/page_1.pdf-1",
    "pre_text": ["sales rose ."],
    "post_text": [],
    "table": [["", "2022", "2023"], ["sales", "5", "7"]],
    "annotation": {"dialogue_break": TURNS, "turn_program": ["7", "subtract(7, 5)"], "exe_ans_list": [7.0, 2.0]},
}
REFORMATTED = {"id": PUBLISHED["id"], "questions": TURNS, "programs": ["ans = 7", "ans = 7 - 5"], "answer": 2.0}
REFORMATTED |= {"text": "sales rose .", "table": " | 2022 | 2023\nsales | 5 | 7"}


def read(tmp_path, record, **options):
    (tmp_path / "data.json").write_text(json.dumps(record, **options))
    return read_problems(str(tmp_path / "data.json"))


def test_medqa(tmp_path):
    (problem,) = read(tmp_path, MEDQA | {"answer_idx": "B"})
    assert (problem.reference.answer, problem.query.options) == ("B", {"A": "Lung", "B": "Liver"})
    with pytest.raises(UserError, match="no such option"):
        read(tmp_path, MEDQA | {"answer_idx": "E"})


@pytest.mark.parametrize("indent", [None, 2])
def test_pubmedqa_hides_the_conclusion(tmp_path, indent):
    abstract = {"QUESTION": "Does tea help?", "CONTEXTS": ["We gave tea."], "LONG_ANSWER": "Tea helps."}
    (problem,) = read(tmp_path, {"17": abstract | {"final_decision": "yes"}}, indent=indent)
    assert (problem.id, problem.reference.answer) == ("17", "yes") and "Tea helps" not in repr(problem)


@pytest.mark.parametrize("record", [PUBLISHED, REFORMATTED])
def test_a_convfinqa_turn_carries_those_before_it(tmp_path, record):
    first, second = read(tmp_path, [record])
    assert (first.query.question, first.reference.answer) == (TURNS[0], "7")
    assert second.query.question == f"Q: {TURNS[0]} A: 7\nQ: {TURNS[1]}" and "sales | 5 | 7" in second.query.context
    assert (second.reference.solution, second.columns["document"]) == (
        ("7 - 5 = 2", "Answer: 2"),
        "ACME/2023/page_1.pdf",
    )


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("medqa/phrases_no_exclude_test.jsonl", 1034),
        ("medqa/dev_5options.jsonl", 990),
        ("pubmedqa/ori_pqal.json", 800),
        ("convfinqa/dev_pot.json", 1201),
    ],
)
def test_public_files(public_data, name, count):
    assert len(read_problems(str(public_data / name))) == count


@pytest.mark.parametrize("name", ["dev_pot.json", "train_sample.json"])
def test_convfinqas_programs_reach_their_answers(public_data, name):
    problems = read_problems(str(public_data / "convfinqa" / name))
    last_turns = {problem.id.partition("#")[0]: problem for problem in problems}.values()
    assert sum(bool(problem.reference.steps) for problem in last_turns) > 0.9 * len(last_turns)
