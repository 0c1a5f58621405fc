"""The built wheel, installed apart from the checkout. Its dependencies are borrowed from this environment."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_by_name_and_after_init(tmp_path, policy_folder, encoder_folder):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    venv.create(tmp_path / "env")
    python, rlprm = tmp_path / "env/bin/python", tmp_path / "env/bin/rlprm"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", ROOT)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert run(python, "-c", "import rlprm; print(rlprm.__file__)").startswith(str(packages))
    assert (packages / "rlprm/py.typed").exists() and run(rlprm, "--version").startswith("rlprm 0.")
    assert "torch" not in run(python, "-c", "import sys, rlprm.cli; print(*sys.modules)").split()

    flags = f"""--model {policy_folder} --data.train.size 4 --data.validation null --data.eval.size 2
        --warm_start.examples 2 --trainer.max_steps 1 --trainer.max_completion_length 8 --trainer.report_to none
        --rewards.grounded_prm.prm.training.backbone {encoder_folder} --rewards.grounded_prm.prm.training.traces 16"""
    assert "Held-out accuracy" in run(rlprm, "train", "fin_grpo", *flags.split(), "--output_dir", "named")
    run(rlprm, "init", "mine")
    launch = [python, "-m", "accelerate.commands.launch", "mine/recipes/fin_grpo.yaml"]
    assert "Held-out accuracy" in run(*launch, *flags.split(), "--output_dir", "launched")
    assert "Report:" in run(rlprm, "report", "launched")
