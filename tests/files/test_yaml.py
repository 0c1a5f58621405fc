import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlprm.errors import UserError
from rlprm.files.yaml import dump_yaml, parse_yaml_value, read_yaml


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("yaml") / "r.yaml"

    def write_and_read(text):
        path.write_text(text, encoding="utf-8")
        return read_yaml(path)

    return write_and_read


def test_exponents_are_numbers_while_no_and_dates_are_text(read):
    assert read("rate: 1e-5\nsave: no\nname: 2030-01-31") == {"rate": 0.00001, "save": "no", "name": "2030-01-31"}


def test_a_file_of_comments_is_empty(read):
    assert read("# nothing yet\n") == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n\tb: 1", "r.yaml, line 2: YAML does not allow a tab"),
        ("a:\n  b: 1\n  b: 2", "r.yaml, line 3: the key 'b' is repeated"),
        ("# list\n- a", "r.yaml, line 2: found a list"),
        ("seed:1", "r.yaml, line 1: found a single value"),
        ("a: [1\nb: 2", "r.yaml, line 2: not valid YAML"),
        ("a: !!python/name:print", "r.yaml, line 1: not valid YAML"),
        ("a: !!int x", "r.yaml: not valid YAML"),
    ],
)
def test_a_mistake_is_located(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-5", 0.00001), ("false", False), ("null", None), ("[a, 2]", ["a", 2]), ("{k: 1}", {"k": 1}), ("'3'", "3")],
)
def test_command_line_values_are_typed(text, value):
    assert parse_yaml_value(text) == value


@pytest.mark.parametrize("text", ["", "-", "run #2", "Note: be brief", "Step:", "pkg.mod:reward", "*.json", "\n\n"])
def test_command_line_text_stays_as_typed(text):
    assert parse_yaml_value(text) == text


def test_an_unclosed_list_is_refused():
    with pytest.raises(UserError, match="Close its brackets"):
        parse_yaml_value("[1, 2")


_TEXT = st.text("ae019.-:# '\né", max_size=8)


@given(st.dictionaries(_TEXT, st.none() | st.booleans() | st.floats(allow_nan=False) | _TEXT | st.lists(_TEXT)))
def test_a_dump_reads_back_in_order(read, data):
    assert list(read(dump_yaml(data)).items()) == list(data.items())
