import csv
import io
import json
from datetime import datetime

import datasets
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

from rlprm import UserError, read_labels, read_problems
from rlprm.knowledge.base import load_knowledge

QUESTIONS = ["Fee, in €?", 'Form "B";\nwhich number?', "Rate?", "Damages?", "Which court?"]
ANSWERS = ["12.5", "007", "12.5%", "1234567.5", "N/A"]
ROWS = [["Question", "Answer", "Topic"], *([q, a, "law"] for q, a in zip(QUESTIONS, ANSWERS, strict=True))]


def text_of(rows, delimiter=","):
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows(rows)
    return stream.getvalue()


def with_answers(*answers):
    return [ROWS[0], *([q, a, "law"] for q, a in zip(QUESTIONS, answers, strict=True))]


@pytest.fixture
def read(tmp_path):
    def read(content, name="q.csv", **settings):
        if isinstance(content, Workbook):
            content.save(tmp_path / (name := "q.xlsx"))
        else:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_problems(tmp_path / name, **settings)

    return read


def answers(problems):
    return [problem.reference.answer for problem in problems]


def workbook(rows, formats={}):  # noqa: B006
    book = Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in formats.items():
        book.active[cell].number_format = number_format
    return book


SAVED = {
    "marked": text_of(ROWS).encode("utf-8-sig"),
    "UTF-16 with tabs": text_of(ROWS, "\t").encode("utf-16"),
    "Windows-1252": text_of(ROWS).encode("cp1252"),
    "German": text_of(with_answers("12,5", "007", "12,5 %", "1.234.567,5", "N/A"), ";"),
    "French": text_of(with_answers("12,5", "007", "12,5\u00a0%", "1\u202f234\u202f567,5", "N/A"), ";"),
    "grouped": text_of(with_answers("12.5", '="007"', "12.5%", "1,234,567.5", "N/A")),
    "titled": text_of([["Questions; 2030"], ["Exported", "today"], [], *ROWS]),
    "untidy": text_of([["", *(f" {cell}\u00a0" for cell in row), ""] for each in ROWS for row in (each, [""] * 3)]),
    "joined": text_of([*ROWS[:3], ROWS[0], *ROWS[3:]]),
    "workbook": workbook([["Title"], *with_answers(12.5, 7, 0.125, 1234567.5, "N/A")], {"B4": "000", "B5": "0%"}),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_problems(read, name):
    clean = read("\n".join(json.dumps(dict(zip(ROWS[0], row, strict=True))) for row in ROWS[1:]), "q.jsonl")
    encoding = {"UTF-16 with tabs": "utf-16", "Windows-1252": "cp1252"}.get(name)
    assert read(SAVED[name], encoding=encoding) == clean and answers(clean) == ANSWERS


@given(
    st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1, max_size=4), st.sampled_from([",.", ".,", " ,", "'."])
)
def test_numbers_read_back_in_any_locale(tmp_path_factory, numbers, marks):
    rows = [["q", f"{number:,}".translate(str.maketrans(",.", marks))] for number in numbers]
    (path := tmp_path_factory.mktemp("sheet") / "q.csv").write_text(text_of([["question", "answer"], *rows], ";"))
    assert answers(read_problems(path)) == list(map(str, numbers))


def test_a_number_that_reads_two_ways_is_decided_by_its_column_or_by_the_setting(read):
    assert answers(read("question;answer\na;1,234\nb;0,5")) == ["1.234", "0.5"]
    assert answers(read("question;answer\na;1,234\nb;0.5")) == ["1234", "0.5"]
    assert answers(read("question;answer\na;1,5E+03\nb;3.400-\nc;2,5 kg")) == ["1.5E+03", "-3400", "2.5 kg"]
    assert answers(read("question;answer\na;1.234", decimal=",")) == ["1234"]
    assert answers(read('question,answer\na,"1,3"\nb,12.3', decimal=".")) == ["1,3", "12.3"]
    (problem,) = read("id;question;answer;section;weight\n1.100;2,5;0,5;12.3;0,25")
    assert (problem.id, problem.query.question, problem.columns) == (
        "1.100",
        "2,5",
        {"section": "12.3", "weight": "0.25"},
    )


@pytest.mark.parametrize("delimiter", [",", "\t", "|", None])
@pytest.mark.parametrize("other", ["1,250", "$12,000", "1.250", "1,2,3", "(4,5)"])
def test_two_roots_do_not_set_the_decimal_mark_for_other_answers(read, delimiter, other):
    rows = [["question", "answer"], ["a", "2,3"], ["b", other], ["c", "7"]]
    content = text_of(rows, delimiter) if delimiter else workbook(rows)
    with pytest.raises(UserError, match=r" 3: .* could be .* '2,3' \(.* 2\) does not settle it. Set `decimal`"):
        read(content)
    plain = other if other in ("1,2,3", "(4,5)") else other.replace(",", "")
    assert answers(read(content, decimal=".")) == ["2,3", plain, "7"]


@pytest.mark.parametrize("delimiter", [",", "\t", "|", None])
@pytest.mark.parametrize("pair", ["2,3", "-1,4", "0,5", "10,20"])
def test_a_pair_of_numbers_is_not_taken_for_a_decimal(read, delimiter, pair):
    rows = [["question", "answer"], ["a", "7"], ["b", pair]]
    content = text_of(rows, delimiter) if delimiter else workbook(rows)
    with pytest.raises(UserError, match=r" 3: .* or a list of numbers. Set `decimal`"):
        read(content)
    assert answers(read(content, decimal=".")) == ["7", pair]
    assert answers(read(content, decimal=",")) == answers(read(text_of(rows, ";"))) == ["7", pair.replace(",", ".")]


def test_a_comma_that_can_mean_only_one_thing_needs_no_setting(read):
    assert answers(read("question\tanswer\na\t2,3\nb\t12,5 %")) == ["2.3", "12.5%"]
    assert answers(read('question,options,answer\na,"2,3\n1,6","2,3"')) == ["2,3"]


def test_a_last_question_of_the_kind_sum_is_no_row_of_totals(read):
    assert answers(read("kind,question,answer\nspan,Who?,Ann\nsum,What is 1 + 1?,2")) == ["Ann", "2"]


def test_a_cell_does_not_set_the_decimal_mark_for_another_column(read):
    for content in ("question\tanswer\tpages\na\t1,250\t2,3", "question;answer;section\na;1.250;3.2"):
        with pytest.raises(UserError, match="does not settle it"):
            read(content)
    problems = read('question,answer,cost\na,"0,05","2,3"\nb,1,"1,250"')
    assert [problem.columns["cost"] for problem in problems] == ["2,3", "1,250"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question;answer\na;1,234", r"line 2: '1,234' could be 1234 or 1.234. Set `decimal`"),
        ("question;answer\na;1.5\nb;2,5", r"line 3: '2,5' has a decimal comma, but '1.5'"),
        ("question,answer\na,1,234", "line 2: there are 3 cells under 2 headings"),
        ('question,answer\n"a,1\nb,2', "line 2: not valid CSV"),
        ("question,answer\na,1\nb,", "line 3: 'answer' is missing or empty"),
        ("question,answer\na,1\nTotal,1", "line 3: this looks like a row of totals"),
        ("id,question,answer\n1,a,1\nTotal,1,1", "line 3: this looks like a row of totals"),
        ("Question,Correct Answer,Solution\na,5,2 + 3", "both 'Correct Answer' and 'Solution' could be the answer"),
        ('question,answer,steps\na,1,"[""\\frac{1}{2}""]"', "would be read as an escape"),
        ("question,answer\na,#DIV/0!", "line 2: a cell holds the error #DIV/0!"),
        ("Frage,Antwort\na,1", "this row has: Frage, Antwort.*--column question=NAME"),
        ("question,answer,options\na,B,['x' 'y']", "no commas between its items"),
        ("question,answer,A,B\na,1,x,y", "could count the options from 0 or from 1"),
        ("question,answer,options\na,B,x or y", "only one option"),
        (workbook([["question", "answer"], ["a", "=1+1"]]), "row 2: the formula in B2 has no saved result"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


@pytest.mark.parametrize("name", ["q.xlsx", "q.parquet"])
def test_a_damaged_file_is_refused(read, name):
    with pytest.raises(UserError, match="cannot be read as"):
        read("question,answer\na,1", name)


@pytest.mark.parametrize(
    ("header", "cells"),
    [(["A", "B"], ["x", "y"]), (["Option A", "Option B", "Option C"], ["x", "y", ""])]
    + [(["Choices"], [cell]) for cell in ("x\ny", "a) x\nb) y", '["x", "y"]', "{'A': 'x', 'B': 'y'}")],
)
def test_options_in_columns_lines_or_brackets(read, header, cells):
    (problem,) = read(text_of([["question", "answer", *header], ["q", "[0, 1]", *cells]]))
    assert (problem.query.options, problem.reference.answer, problem.columns) == ({"A": "x", "B": "y"}, "[0, 1]", {})


def test_a_mapping_moves_columns_and_loses_none(read):
    content = "Akte,Frage,Urteil,Answer,Weg\nx-1,q,ja,long,a"
    (problem,) = read(content, columns={"question": "frage", "answer": "Urteil", "steps": "Weg", "document": "Akte"})
    assert (problem.query.question, problem.reference.solution) == ("q", ("a", "Answer: ja"))
    assert problem.columns == {"original_Answer": "long", "document": "x-1"}
    with pytest.raises(UserError, match=r"no such column. Did you mean 'Urteil'"):
        read(content, columns={"answer": "Urtail"})
    with pytest.raises(UserError, match=r"columns.anser"):
        read(content, columns={"anser": "Urteil"})


def test_a_workbooks_sheets_merged_cells_and_dates(read):
    book = workbook([["Read me"]])
    for name in ("train", "test"):
        sheet = book.create_sheet(name)
        for row in (["context", "question", "answer"], [name, "a", datetime(2030, 1, 2)], [None, "b", 0.1 + 0.2]):
            sheet.append(row)
        sheet.merge_cells("A2:A3")
        sheet["XFD1048576"].number_format = "0%"
    with pytest.raises(UserError, match="Set `sheet` to one of: train, test"):
        read(book)
    problems = read(book, sheet="test")
    assert answers(problems) == ["2030-01-02", "0.3"] and {each.query.context for each in problems} == {"test"}
    del book["test"]
    assert read(book)[0].query.context == "train"


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Fee?"}]
NAMES = ["Lisbon", "Lisboa"]


def test_trls_and_verls_conversations_reach_the_policy_whole(read, tmp_path):
    table = {"prompt": [CHAT], "reward_model": [{"ground_truth": "5"}]}
    parquet.write_table(pyarrow.table(table), tmp_path / "q.parquet")
    completion = [{"role": "assistant", "content": "5"}]
    for (problem,) in (
        read_problems(tmp_path / "q.parquet"),
        read(json.dumps({"prompt": CHAT, "completion": completion}), "q.jsonl"),
        read(text_of([["prompt", "answer"], [CHAT, 5]])),
    ):
        assert (problem.query.question, problem.columns["prompt"], problem.reference.answer) == ("Fee?", CHAT, "5")
    assert answers(read('{"prompt": "Fee?"}', "q.jsonl", columns={"answer": None})) == [""]


@pytest.mark.parametrize(
    ("gold", "column"),
    [
        ({"reward_model": {"ground_truth": {"target": NAMES}}}, None),
        ({"reward_model": {"ground_truth": {"target": NAMES}}}, "reward_model.ground_truth"),
        ({"reward_model": {"ground_truth": {"target": NAMES}}}, "reward_model.ground_truth.target"),
        ({"answers": {"text": NAMES, "answer_start": [3, 9]}}, None),
        ({"golden_answers": NAMES}, None),
        ({"golden_answers": NAMES}, "golden_answers"),
    ],
)
def test_the_names_that_search_data_lists_are_alternatives(read, gold, column):
    (problem,) = read(json.dumps({"prompt": CHAT, **gold}), "q.jsonl", columns={"answer": column} if column else {})
    assert (problem.reference.answer, problem.reference.aliases) == ("Lisbon", ("Lisboa",))


def test_single_precision_keeps_its_digits(tmp_path):
    table = pyarrow.table({"question": ["q"], "answer": pyarrow.array([0.1], pyarrow.float32())})
    parquet.write_table(table, tmp_path / "q.parquet")
    assert answers(read_problems(tmp_path / "q.parquet")) == ["0.1"]


def test_datasets_keep_codes_in_csv_and_name_their_classes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "codes").mkdir()
    (tmp_path / "codes" / "train.csv").write_text("question,answer,level\na,007,1\nb,N/A,2\n")
    (tmp_path / "codes" / "more.csv").write_text("question,answer,level\nc,1,3\n")
    problems = read_problems(tmp_path / "codes")
    assert answers(problems) == ["007", "N/A"] and problems[0].columns == {"level": 1}
    assert "are not read: more.csv" in caplog.text
    dataset = datasets.Dataset.from_list([{"question": "q", "choices": ["x", "y"], "label": 1, "share": 0.1}])
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["A", "B"]))
    dataset.cast_column("share", datasets.Value("float32")).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "q.parquet")
    assert answers(read_problems(tmp_path / "saved")) == answers(read_problems(tmp_path / "q.parquet")) == ["B"]
    assert answers(read_problems(tmp_path / "saved", columns={"answer": "share"})) == ["0.1"]


@pytest.mark.parametrize(
    ("name", "content", "questions", "expected"),
    [
        ("q.tsv", 'question\tanswer\n"Act of God?\tx\nIs it 5"\ty', ['"Act of God?', 'Is it 5"'], ["x", "y"]),
        ("q.txt", 'question\tanswer\n"Tort" means?\tx', ['"Tort" means?'], ["x"]),
        ("q.csv", 'question,answer\n"a" ,"1" \nQuestion,Answer,', ["a"], ["1"]),
        ("q.csv", 'question,answer,pages\nSum,"1,250","3,4"\nb,2.125,5', ["Sum", "b"], ["1250", "2.125"]),
        ("q.csv", 'question;options;answer\na;"1,5\n2,5";1,5\nb;;2,5', ["a", "b"], ["1,5", "2.5"]),
        ("q.jsonl", '{"question": "a", "options": ["x", "y"], "answer": "1", "answer_idx": 0}', ["a"], ["1"]),
    ],
)
def test_untidy_rows_keep_their_meaning(read, name, content, questions, expected):
    problems = read(content, name)
    assert [each.query.question for each in problems] == questions and answers(problems) == expected


def test_other_columns_are_not_mistaken_for_roles_or_amounts(read):
    (problem,) = read("Issue;Answer;a;b;prompt;Section\nq;5,5;1;2;v2;4.100", columns={"question": "Issue"})
    assert problem.columns == {"a": "1", "b": "2", "original_prompt": "v2", "Section": "4.100"}


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Frage,Urteil\na,1\nquestion,answer\nb,2", "line 3 is taken for the header"),
        ("question,answer,notes\nWho pays, A or B?,A\nFee?,1", "line 2 has more cells than line 3"),
        ('question,answer\na,"1,02"', "taken to have a decimal comma"),
    ],
)
def test_a_doubtful_reading_is_not_silent(read, caplog, content, warning):
    assert read(content) and warning in caplog.text


def test_a_knowledge_base_gives_the_same_passages_from_any_spreadsheet(tmp_path):
    (tmp_path / "a.csv").write_text("Section,Fee\n12.1,1250.5\n")
    (tmp_path / "b.csv").write_bytes("Section;Fee\r\n12.1;1.250,5\r\n".encode("utf-8-sig"))
    workbook([["Section", "Fee"], ["12.1", 1250.5]]).save(tmp_path / "c.xlsx")
    assert [passage.text for passage in load_knowledge(tmp_path)] == [f"12.1: Fee = 1250.5. ({name})" for name in "abc"]


def test_step_labels_by_the_step_or_by_the_trace(tmp_path):
    by_step = [["Marks"], ["ID", "Question", "Step", "Label"], [1, "q", "a", True], [None, None, "b", "Wrong"]]
    workbook([*by_step, [2, None, "c", None]]).save(tmp_path / "steps.xlsx")
    by_trace = [["id", "question", "steps", "labels"], [1, "q", "a\nb", [True, False]], [2, "q", ["c"], "[null]"]]
    (tmp_path / "traces.csv").write_text(text_of(by_trace, ";"))
    traces = read_labels(tmp_path / "steps.xlsx")
    assert traces == read_labels(tmp_path / "traces.csv")
    assert [(each.trace.steps, each.labels) for each in traces] == [(("a", "b"), (True, False)), (("c",), (None,))]
    (tmp_path / "bare.csv").write_text("question,step,label\nq,Answer: 1,1\nq,Answer: 2,0")
    with pytest.raises(UserError, match="line 3: a second trace"):
        read_labels(tmp_path / "bare.csv")
