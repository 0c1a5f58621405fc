import json

import pytest

from rlprm import UserError, read_labels, read_problems
from rlprm.files import tables
from rlprm.files.records import MOST_STEPS
from rlprm.files.yaml import parse_yaml_value, read_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
LONG = ["step"] * (MOST_STEPS + 1)
DEEP = "[" * 101 + "]" * 101
CASES = {
    "aliases.yaml": (read_yaml, lambda: BOMB, "over 100,000 values"),
    "circle.yaml": (read_yaml, lambda: "a: &a [*a]", "over 100,000 values"),
    "deep.yaml": (read_yaml, lambda: f"a: {DEEP}", "nested over 100 deep"),
    "long.yaml": (read_yaml, lambda: "#" * 1_000_001, "over 1,000,000 characters"),
    "deep.jsonl": (read_problems, lambda: f'{{"a": {DEEP}}}', "line 1: values are nested over 100 deep"),
    "wide.jsonl": (read_problems, lambda: json.dumps({"a": "x" * 10**7}), "over 10,000,000 characters"),
    "wide.csv": (read_problems, lambda: "question,answer\n" + "x" * 10**7 + ",1", "over 10,000,000 characters"),
    "steps.jsonl": (read_problems, lambda: json.dumps({"question": "q", "answer": 1, "steps": LONG}), "limit is 5,000"),
    "labels.jsonl": (read_labels, lambda: json.dumps({"problem": "q", "steps": LONG, "label": -1}), "limit is 5,000"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    reader, content, message = CASES[name]
    (tmp_path / name).write_text(content())
    with pytest.raises(UserError, match=message):
        reader(tmp_path / name)


def test_a_workbook_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    from openpyxl import Workbook

    Workbook().save(tmp_path / "q.xlsx")
    monkeypatch.setattr(tables, "WORKBOOK_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to over 1,000 bytes"):
        read_problems(tmp_path / "q.xlsx")


def test_ordinary_aliases_and_nesting_pass():
    assert parse_yaml_value("{a: &a [1], b: *a}") == {"a": [1], "b": [1]}
    assert parse_yaml_value(DEEP[1:-1]) == json.loads(DEEP[1:-1])
