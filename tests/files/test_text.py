import json

import pytest

from rlprm.errors import UserError
from rlprm.files.text import read_text
from rlprm.files.yaml import read_yaml
from rlprm.knowledge.base import load_knowledge
from rlprm.tasks.readers import Reading, read_problems


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_give_the_same_text(tmp_path, encoding, newline):
    path = tmp_path / "notes.txt"
    path.write_text("café: €5\n“net”\n", encoding=encoding, newline=newline)
    assert read_text(path, None if encoding.startswith("utf-8") else encoding) == "café: €5\n“net”\n"


@pytest.mark.parametrize("suffix", [".csv", ".txt", ".jsonl"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Доход?", "cp1251"), ("Příjmy?", "cp1250"), ("收入多少", "gbk"), ("Café?", "cp1252")]
    + [("Sales?", name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, text, encoding, suffix):
    content = f'{{"question": "{text}", "answer": 1}}' if suffix == ".jsonl" else f"question,answer\n{text},1"
    (path := tmp_path / f"q{suffix}").write_text(content, encoding=encoding)
    with pytest.raises(UserError, match=rf"q{suffix}.*Save it as UTF-8 text, or set `encoding`"):
        read_problems(path)
    assert read_problems(path, encoding=encoding)[0].query.question == text


def test_the_encoding_key_is_offered_only_where_it_applies(tmp_path):
    (tmp_path / "notes.md").write_text("Доход: 5", encoding="cp1251")
    (tmp_path / "q.csv").write_text("question,answer,document\nq,5,notes.md")
    for read in (load_knowledge, read_yaml, lambda _: read_problems(tmp_path / "q.csv", encoding="cp1251")):
        with pytest.raises(UserError, match=r"notes.md, line 1: this is not valid utf-8 text. Save it as UTF-8 text\."):
            read(tmp_path / "notes.md")
    with pytest.raises(UserError, match="`encoding` is for text files"):
        read_problems(tmp_path, encoding="cp1251")


@pytest.mark.parametrize("encoding", ["ansi-ish", "base64", "undefined"])
def test_an_unknown_encoding_is_named(tmp_path, encoding):
    (tmp_path / "q.csv").write_text("question,answer\nq,1")
    with pytest.raises(UserError, match=f"'{encoding}' is not a known text encoding"):
        read_problems(tmp_path / "q.csv", encoding=encoding)


def test_the_default_encoding_is_no_part_of_a_stored_recipe():
    assert "encoding" not in Reading().model_dump() and "encoding" not in repr(Reading())
    assert Reading(encoding="gbk").model_dump()["encoding"] == "gbk"


@pytest.mark.parametrize("sound", ["café", "Moody\u2019s", "Доход", "A组", "€5"])
def test_damaged_utf8_is_refused_rather_than_garbled(tmp_path, sound):
    path = tmp_path / "notes.txt"
    path.write_bytes(f"{sound}\n".encode() + b"th\xe9\n")
    with pytest.raises(UserError, match=r"line 2.*Save it as UTF-8"):
        read_text(path)


@pytest.mark.parametrize(
    ("name", "message"), [("absent.txt", "no such file"), (".", "is a folder"), ("book.zip", "not a text file")]
)
def test_what_is_not_a_text_file_is_named(tmp_path, name, message):
    (tmp_path / "book.zip").write_bytes(b"PK\x03\x04\x00\x00")
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / name)


@pytest.mark.parametrize(
    "command",
    [
        "grade rows.jsonl",
        "data convert rows.jsonl",
        "data check rows.jsonl --model {model}",
        "prm sheet rows.jsonl --out sheet.csv",
        "prm eval rows.jsonl --scores scores.jsonl",
        "prm label rows.jsonl --out labels.jsonl --method corruptions --samples 2",
        "eval {model} --data rows.jsonl --samples 0 --trainer.max_completion_length 2 --trainer.bf16 false",
    ],
)
def test_commands_take_the_encoding_that_their_refusal_offers(rlprm, policy_folder, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    row = {"id": "a", "question": "Доход?", "answer": "3", "response": "3", "steps": ["1 + 2 = 3"], "labels": [True]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row, ensure_ascii=False), encoding="cp1251")
    (tmp_path / "scores.jsonl").write_text('{"id": "a", "scores": [0.9]}')
    words = command.format(model=policy_folder).split()
    assert "--encoding" in rlprm(*words, status=2).err
    rlprm(*words, "--encoding", "cp1251")
