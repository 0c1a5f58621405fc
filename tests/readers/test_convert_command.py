import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from rlprm.cli import app
from rlprm.tasks.readers import read_problems

FIXTURES = Path(__file__).parents[1] / "fixtures"
CONVERT = [sys.executable, "-m", "rlprm", "data", "convert"]


def convert(name, *options):
    result = CliRunner().invoke(app, ["data", "convert", str(FIXTURES / name), *options], catch_exceptions=False)
    return result.stdout_bytes


@pytest.mark.parametrize("name", ["finqa.json", "tatqa.json", "gsm8k.jsonl", "plain.jsonl"])
def test_converted_problems_read_back_the_same(tmp_path, name):
    (tmp_path / "out.jsonl").write_bytes(convert(name))
    assert read_problems(str(tmp_path / "out.jsonl")) == read_problems(str(FIXTURES / name))


def test_reports_can_be_cut():
    row = json.loads(convert("finqa.json", "--max-context-chars", "60").splitlines()[0])
    assert row["context"] == "( in millions ) | 2022 | 2021\ntile sales | $ 640 | $ 500"


def test_a_mistake_exits_with_2_and_one_line(tmp_path):
    result = subprocess.run([*CONVERT, tmp_path / "absent.json"], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert "absent.json: no such file" in message


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*CONVERT, FIXTURES / "plain.jsonl"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert result.stderr == b""


def test_starting_the_command_imports_nothing_heavy():
    code = "import sys, rlprm.cli; print(sorted({'torch', 'datasets', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
