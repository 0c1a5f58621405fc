import csv
import io
import json
from pathlib import Path

import pytest

from rlprm import UserError, read_labels
from rlprm.labelling.files import blind_sheet, label_line, read_sheet
from rlprm.metrics.steps import counted_steps
from rlprm.types import LabelledTrace, Problem, Query, Reference, Trace

FIXTURE = Path(__file__).parents[1] / "fixtures" / "step_labels.jsonl"


def test_each_format_counts_its_steps_in_its_own_way():
    traces = read_labels(FIXTURE)
    assert [item.first_error for item in traces[:4]] == [1] * 4
    assert [item.id for item in traces[:3]] == ["sums-1", "m", "step_labels-3"]
    assert [item.outcome for item in traces[:4]] == [False, False, False, None]
    assert traces[0].about == {"generator": "abacus", "domain": "sums"} and traces[1].critiques[1] == "It is 9."


@pytest.mark.parametrize("neutral", [True, False, None])
def test_prm800k_follows_the_chosen_path_and_keeps_the_rejected_steps(neutral):
    assert [(item.trace.steps[-1], item.labels) for item in read_labels(FIXTURE, neutral)[4:-1]] == [
        ("2 + 3 = 6", (False,)),
        ("2 * 3 = 6", (neutral, False)),
        ("5 + 4 = 8", (neutral, True, False)),
    ]


def test_a_problems_document_reaches_its_labels(tmp_path):
    query = Problem("p", Query("Revenue?"), Reference("330"), {"Document": "reports/birch.pdf"}).query
    (tmp_path / "a.jsonl").write_text(label_line(LabelledTrace(Trace(query, ("330",)), (True,), (None,), id="1")))
    (tmp_path / "b.csv").write_text("question,document,step,label\nRevenue?,reports/birch.pdf,330,1\n,,So 330,1\n")
    for file in ("a.jsonl", "b.csv"):
        assert [item.trace.query.document for item in read_labels(tmp_path / file)] == ["reports/birch.pdf"]


def test_what_is_written_is_read_back(tmp_path):
    traces = read_labels(FIXTURE)
    (tmp_path / "again.jsonl").write_text("".join(map(label_line, traces)))
    assert read_labels(tmp_path / "again.jsonl") == traces


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "q", "steps": ["a"], "label": 1}, "from 0 to 0, or -1"),
        ({"problem": "q", "steps": ["a", "b"], "label": True}, "'label' is True"),
        ({"question": "q", "model_output_steps": ["a"], "model_output_solution_first_error_step": 0}, "from 1 to 1"),
        ({"question": "q", "steps": ["a"], "labels": [True, False]}, "2 labels for 1 steps"),
        ({"question": "q", "steps": ["a"], "labels": ["maybe"]}, "Write true, false or null"),
        ({"question": "q", "steps": ["a"], "labels": [True], "soft": [2]}, "not from 0 to 1"),
        ({"question": "q", "steps": ["a"], "labels": [True], "format": 2}, "Upgrade rlprm"),
        ({"question": {}, "label": {}}, "not a whole PRM800K record"),
        ({"question": "q", "answer": "3"}, "not step labels"),
    ],
)
def test_bad_labels_are_refused_by_line(tmp_path, row, message):
    (tmp_path / "labels.jsonl").write_text(json.dumps(row))
    with pytest.raises(UserError, match=f"line 1.*{message}"):
        read_labels(tmp_path / "labels.jsonl")


@pytest.mark.parametrize(
    ("name", "sound", "flawed"),
    [
        ("processbench/gsm8k.json", 155, 163),
        ("mr_gsm8k/wrong_solutions.json", 0, 464),
        ("mr_gsm8k/processbench_format.json", 558, 570),
        ("bigbench_mistake/multistep_arithmetic.jsonl", 46, 185),
    ],
)
def test_public_labels(public_data, name, sound, flawed):
    firsts = [item.first_error for item in read_labels(public_data / name)]
    assert (firsts.count(None), len(firsts) - firsts.count(None)) == (sound, flawed)


def test_a_sheet_is_blind_and_inert_and_reads_back_as_a_spreadsheet_saves_it(tmp_path):
    about = {"generator": "secret-model"}
    traces = [
        LabelledTrace(Trace(Query(f"q{n}"), ("=1+1", "@cmd")), (True, False), (None, "secret"), str(n), about=about)
        for n in range(6)
    ]
    text = blind_sheet(traces, 4, seed=0)
    header, *rows = csv.reader(io.StringIO(text))
    assert len(rows) == 4 and "secret" not in text and all(row[4] in ("'=1+1", "'@cmd") for row in rows)

    for row, word in zip(rows, ["Right ", "WRONG", "", "n"], strict=True):
        row[5] = word
    with (tmp_path / "marked.csv").open("w", encoding="utf-16", newline="") as file:
        csv.writer(file, delimiter=";").writerows([header, *reversed(rows)])
    marked = read_sheet(tmp_path / "marked.csv", traces, "utf-16")
    assert [item.labels[-1] for item in marked] == [False, False, True]
    assert [f"'{item.trace.steps[-1]}" for item in marked] == [rows[n][4] for n in (3, 1, 0)]
    with pytest.raises(UserError, match="in none of these traces"):
        read_sheet(tmp_path / "marked.csv", traces[:1], "utf-16")


def test_the_steps_that_prm800ks_branches_share_count_once():
    branches = read_labels(FIXTURE)[4:-1]
    assert len(list(counted_steps([(item, [0.5] * len(item.labels)) for item in branches]))) == 5
