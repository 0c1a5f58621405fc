import pytest

from rlprm.errors import UserError
from rlprm.knowledge.base import load_knowledge
from rlprm.types import Passage


def test_a_folder_is_read_in_order_with_titles_said_once(tmp_path):
    (tmp_path / "b.jsonl").write_text('{"Title": "Equity", "Text": "equity is what is left.", "source": "x"}')
    (tmp_path / "a.jsonl").write_text('{"id": 0, "title": "Margin", "text": "Profit over sales."}\n{"text": "Cash."}')
    (tmp_path / "README.md").write_text("Not an entry.")
    (tmp_path / "._a.jsonl").write_bytes(b"\0\5")
    assert load_knowledge(tmp_path) == [
        Passage("0", "Margin: Profit over sales."),
        Passage("a:2", "Cash."),
        Passage("b:1", "equity is what is left."),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no entries found"),
        ('{"text": "a"}\n{"body": "b"}', "line 2: the entry has no text"),
        ('{"id": "x", "text": "a"}\n{"id": "x", "text": "b"}', "line 2: the id 'x' is already used at .*line 1"),
    ],
)
def test_a_bad_knowledge_base_is_refused(tmp_path, text, message):
    (tmp_path / "kb.jsonl").write_text(text)
    with pytest.raises(UserError, match=message):
        load_knowledge(tmp_path / "kb.jsonl")
