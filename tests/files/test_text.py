import pytest

from rlprm.errors import UserError
from rlprm.files.text import read_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_give_the_same_text(tmp_path, encoding, newline):
    path = tmp_path / "notes.txt"
    path.write_text("café: €5\n“net”\n", encoding=encoding, newline=newline)
    assert read_text(path) == "café: €5\n“net”\n"


@pytest.mark.parametrize(
    "text", ["CAFÉ\u2019S sales: €5", "«\xa0créé\xa0»", "„süß“", "“NESTLÉ®”", "“voilà…”", "“café…”"]
)
def test_windows_1252_that_spells_some_utf8_by_chance_is_read_whole(tmp_path, text):
    path = tmp_path / "notes.txt"
    path.write_text(text, encoding="cp1252")
    assert read_text(path) == text


@pytest.mark.parametrize(
    "sound",
    [
        "café",
        "voilà",
        "Moody\u2019s",
        "mœurs",
        "pravdě",
        "Доход",
        "A组",
        "€5",
        "Việt Nam",
        "một số",
        "București",
        "TΔS",
        "Gəncə",
    ],
)
def test_damaged_utf8_is_refused_rather_than_garbled(tmp_path, sound):
    path = tmp_path / "notes.txt"
    path.write_bytes(f"{sound}\n".encode() + b"th\xe9\n")
    with pytest.raises(UserError, match=r"line 2.*Save the file as UTF-8"):
        read_text(path)


@pytest.mark.parametrize(
    ("name", "message"), [("absent.txt", "no such file"), (".", "is a folder"), ("book.zip", "not a text file")]
)
def test_what_is_not_a_text_file_is_named(tmp_path, name, message):
    (tmp_path / "book.zip").write_bytes(b"PK\x03\x04\x00\x00")
    with pytest.raises(UserError, match=message):
        read_text(tmp_path / name)
