import gc
import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "public_data" in item.fixturenames:
            item.add_marker("slow")


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Every training begins with a full collection, which would otherwise walk all that the libraries hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def public_data():
    """The folder of public datasets, which are read in place. A test that uses it is slow."""
    folder = Path(os.environ.get("RLPRM_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set RLPRM_TEST_DATA to a folder of the public datasets")
    return folder


@pytest.fixture(scope="session")
def policy_folder(tmp_path_factory):
    from tiny import save_policy

    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def encoder_folder(tmp_path_factory):
    from tiny import save_encoder

    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Neither read nor fill the user's caches."""
    os.environ["RLPRM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    for kind in ("CACHE", "CONFIG", "DATA"):
        os.environ[f"WANDB_{kind}_DIR"] = str(tmp_path_factory.mktemp("wandb"))


PLUGIN = """
def variety(completion_ids, scale=1, **_):
    return [scale * len(set(ids)) / 10 for ids in completion_ids]
"""


@pytest.fixture
def recipe(tmp_path, policy_folder, encoder_folder, monkeypatch):
    """The quick start at tiny size, in a folder that is not the working one."""
    from rlprm.files.yaml import dump_yaml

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
            {"preset": "grounded_prm", "prm": {"training": {"backbone": encoder_folder, "traces": 16}}},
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
    from rlprm.cli import main

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed

    return run


@pytest.fixture(autouse=True)
def default_logging():
    """Commands give the package's logger a handler of their own."""
    logger = logging.getLogger("rlprm")
    logger.handlers, logger.propagate = [], True
