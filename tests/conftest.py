import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The folder of public datasets, which are read in place."""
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
