import socket

import pytest

from rlprm.cli import main
from rlprm.files.yaml import dump_yaml

PLUGIN = """
def variety(completion_ids, scale=1, **_):
    return [scale * len(set(ids)) / 10 for ids in completion_ids]
"""


@pytest.fixture
def recipe(tmp_path, policy_folder, encoder_folder, monkeypatch):
    """The quick start at tiny size, in a folder that is not the working one."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    (folder / "mine.py").write_text(PLUGIN)
    fields = {
        "extends": "fin_grpo",
        "model": policy_folder,
        "data": {split: {"source": "finance", "size": 5} for split in ("train", "validation", "eval")},
        "warm_start": {"examples": 4, "epochs": 1},
        "rewards": [
            "outcome",
            "mine.py:variety",
            {"preset": "grounded_prm", "prm": {"training": {"backbone": encoder_folder, "traces": 8}}},
        ],
        "trainer": {
            "max_steps": 2,
            "num_generations": 4,
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "max_completion_length": 16,
            "learning_rate": 0.01,
            "eval_steps": 2,
            "bf16": False,
            "report_to": "none",
        },
    }
    path = folder / "tiny.yaml"
    path.write_text(f'launch: 0; import rlprm; rlprm.launch(__file__); r"""\n{dump_yaml(fields)}# """\n')
    return path


@pytest.fixture
def rlprm(capsys):
    """Runs the command in this process, and returns what it printed if it exits with `status`."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.fixture
def unused_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
