import json
from pathlib import Path

import pytest
from tiny import rollout

import rlprm
from rlprm.tasks.answers.spans import holds_span, overlap
from rlprm.tasks.readers import problem_from_row, problem_to_row
from rlprm.types import GoldCall

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_musique_hops_become_searches_and_aliases_count():
    (problem,) = rlprm.read_problems(str(FIXTURES / "musique.jsonl"))
    assert problem.query.context.split("\n")[0] == "Zorb: Zorb is a board game / made by Quill Works."
    assert problem.reference.calls == (
        GoldCall("search", "Zorb maker", "Quill Works", 0),
        GoldCall("search", "Where was Quill Works founded", "Upper Tarn", 1),
    )
    grades = [
        rlprm.OutcomeReward().grade(problem, rollout(f"Answer: {text}")) for text in ("Upper Tarn", "Tarn", "Upper")
    ]
    assert [grade.correct for grade in grades] == [True, True, False]


def test_hotpotqa_as_published_and_as_on_the_hub(tmp_path):
    (problem,) = rlprm.read_problems(str(FIXTURES / "hotpotqa.json"))
    assert problem.reference.steps == ("It is a board game.", "Plink is a card game.")
    assert [call.argument for call in problem.reference.calls] == ["Zorb", "Plink"]

    (row,) = json.loads((FIXTURES / "hotpotqa.json").read_text())
    for key, second in [("context", "sentences"), ("supporting_facts", "sent_id")]:
        row[key] = dict(zip(("title", second), zip(*row[key], strict=True), strict=True))
    (tmp_path / "hub.jsonl").write_text(json.dumps(row))
    assert rlprm.read_problems(str(tmp_path / "hub.jsonl")) == [problem]


@pytest.mark.parametrize(("title", "steps"), [(" plink", 2), ("Absent", 0)])
def test_a_derivation_is_whole_or_left_out(tmp_path, title, steps):
    (row,) = json.loads((FIXTURES / "hotpotqa.json").read_text())
    (tmp_path / "one.jsonl").write_text(json.dumps(row | {"supporting_facts": [["Zorb", 1], [title, "0"]]}))
    (problem,) = rlprm.read_problems(str(tmp_path / "one.jsonl"))
    assert len(problem.reference.steps) == len(problem.reference.calls) == steps


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"context": [["Title"]], "supporting_facts": []}, "must list pairs"),
        ({"paragraphs": [], "question_decomposition": [], "answerable": False}, "unanswerable"),
        ({"paragraphs": [{"title": "T"}], "question_decomposition": []}, "paragraph_text"),
        ({"gold_calls": [{"tool": "search"}]}, "gold_calls.argument"),
    ],
)
def test_a_broken_row_is_named(tmp_path, row, message):
    (tmp_path / "bad.jsonl").write_text(json.dumps({"question": "Q?", "answer": "A", **row}))
    with pytest.raises(rlprm.UserError, match=f"line 1.*{message}"):
        rlprm.read_problems(str(tmp_path / "bad.jsonl"))


@pytest.mark.parametrize("name", ["musique", "hotpotqa"])
def test_the_public_samples_convert_whole_and_most_gold_searches_find_their_results(public_data, name):
    problems, search = rlprm.read_problems(str(public_data / name / "train_sample.json")), rlprm.Search()
    assert len(problems) == 70 and all(problem_from_row(problem_to_row(p), "row") == p for p in problems)
    found = [
        holds_span(search.call(p.query, {"query": call.argument}), call.result)
        for p in problems
        for call in p.reference.calls
    ]
    assert len(found) >= 140 and sum(found) > 0.75 * len(found)


@pytest.mark.parametrize(
    ("answer", "golds", "exact_match", "f1"),
    [
        ("The Upper Tarn.", ["upper tarn"], 1, 1),
        ("Tarn valley", ["Upper Tarn", "Tarn"], 0, 2 / 3),
        ("no way", ["no"], 0, 0),
        (None, ["The"], 0, 0),
    ],
)
def test_exact_match_and_f1(answer, golds, exact_match, f1):
    assert overlap(answer, golds) == {"exact_match": exact_match, "f1": pytest.approx(f1)}
