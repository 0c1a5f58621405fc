import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm.errors import UserError
from rlprm.files.records import read_records


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("records") / "f.jsonl"

    def write_and_read(text):
        path.write_text(text, encoding="utf-8")
        return read_records(path)

    return write_and_read


def test_records_know_their_line_despite_blank_lines_and_unicode_separators(read):
    first, second = read('{"a": "x\u2028y\x85z"}\n\n{"a": 2}')
    assert first.fields == {"a": "x\u2028y\x85z"}
    assert second.where.endswith("f.jsonl, line 3")


def test_one_indented_object_is_a_record(read):
    assert [record.fields for record in read('{\n  "a": 1\n}\n')] == [{"a": 1}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1}\n{"a": \n{"a": 3}', "line 2, column 7: not valid JSON"),
        ('[\n{"a": 1}\n{"a": 2}]', "line 3, column 1: not valid JSON"),
        ('{"a": 1}\n{"a": 1, "a": 2}', "line 2: the key 'a' is repeated"),
        ('[{}, {"a": [{"b": 1, "b": 1}]}]', "record 2: the key 'b' is repeated"),
        ('```json\n{"a": 1}\n```', "line 1.*Remove the Markdown fence"),
        ('// mine\n{"a": 1}', "line 1.*Remove the comment"),
        ('[{"a": 1},]', "trailing comma"),
        ('{"a": 1},\n{"a": 2}', "line 1.*Remove the trailing comma"),
        ('{"a": 1}\n"text"', "line 2: expected an object"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_record_is_located(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@given(st.lists(st.dictionaries(st.text(), st.none() | st.integers() | st.text(), max_size=3), max_size=3))
def test_lines_and_arrays_read_back(read, rows):
    lines = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for text in (lines, json.dumps(rows, indent=2)):
        assert [record.fields for record in read(text)] == rows
