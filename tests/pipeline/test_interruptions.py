import errno
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from launching import log, weights

from rlprm.files.bundled import BUNDLED
from rlprm.runs.folder import RunFolder
from rlprm.trainers.grpo import GRPOTrainer

FLAGS = [
    "--rewards",
    "[mine.py:variety]",
    "--warm_start",
    "null",
    "--trainer.max_steps",
    "6",
    "--trainer.num_iterations",
    "2",
]


def at_update(patch, number, act, method="_prepare_inputs"):
    """`act(trainer, result)` runs once, while that update is under way."""
    original, done = getattr(GRPOTrainer, method), []

    def wrapper(self, *arguments):
        result = original(self, *arguments)
        if self.state.global_step + 1 == number and not done:
            done.append(act(self, result))
        return result

    patch.setattr(GRPOTrainer, method, wrapper)


@pytest.mark.parametrize(
    ("request_stop", "status"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGTERM), 143),
        (lambda: os.kill(os.getpid(), signal.SIGINT), 130),
        (lambda: Path("broken/STOP").touch(), 0),
    ],
    ids=["SIGTERM", "Ctrl-C", "file"],
)
def test_a_request_to_stop_waits_for_the_round_and_resumes_exactly(recipe, rlprm, monkeypatch, request_stop, status):
    flags = [*FLAGS, "--trainer.report_to", "wandb" if status == 143 else "none"]
    handler = signal.getsignal(signal.SIGINT)
    rlprm("train", recipe, "--output_dir", "whole", *FLAGS)
    with monkeypatch.context() as patch:
        at_update(patch, 3, lambda *_: request_stop())
        assert "update 4 is saved" in rlprm("train", recipe, "--output_dir", "broken", *flags, status=status).err
    assert signal.getsignal(signal.SIGINT) is handler and not Path("broken/final").exists()
    rlprm("train", "broken/recipe.yaml", "--resume")
    torch.testing.assert_close(weights("broken/final"), weights("whole/final"), atol=0, rtol=0)
    assert log("broken", "predictions") == log("whole", "predictions")
    assert [row["update"] for row in log("broken", "metrics")] == [row["update"] for row in log("whole", "metrics")]
    assert len({run.name.rpartition("-")[2] for run in Path("broken").glob("wandb/offline-run-*")}) == (status == 143)


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def poison(trainer, _):
    next(weight for weight in trainer.model.parameters() if weight.requires_grad).register_hook(lambda g: g * torch.nan)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("checkpoint", "Cannot write .*checkpoint-4: .*No space left.*last good checkpoint is .*checkpoint-2"),
        ("log", "the disk is full. Free some"),
        ("loss", "The loss is not finite, after 3 updates.*last good checkpoint is .*checkpoint-2"),
        ("gradient", "The weights are not finite, after 4 updates.*last good checkpoint is .*checkpoint-2"),
    ],
)
def test_a_fault_stops_with_a_message_and_leaves_the_last_good_checkpoint(recipe, rlprm, monkeypatch, fault, message):
    flags = [*FLAGS, *["--trainer.save_steps", "2", "--trainer.save_total_limit", "1", "--trainer.eval_steps", "6"]]
    with monkeypatch.context() as patch:
        faults = {
            "checkpoint": lambda *_: patch.setattr(GRPOTrainer, "_save_rng_state", no_space),
            "log": lambda *_: patch.setattr(RunFolder, "append", no_space),
            "loss": lambda _, batch: batch["advantages"].fill_(torch.nan),
            "gradient": poison,
        }
        at_update(patch, 4, faults[fault])
        printed = rlprm("train", recipe, "--output_dir", "out", *flags, status=1).err
    assert re.search(message, printed) and [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-2"]
    rlprm("train", "out/recipe.yaml", "--resume")
    assert [path.name for path in Path("out").glob("*checkpoint*")] == ["checkpoint-6"]


SLURM = {
    "srun": 'shift; SLURM_NODEID=0 exec "$@"',
    "scontrol": 'echo "$@" >> calls; echo first; echo second',
    # The first launch runs out of time, and stops as the trainer would. The second finishes.
    "accelerate": """echo "$@" >> calls; mkdir -p out
        if [ -e out/checkpoint-1 ]; then touch out/summary.json; exit; fi
        kill -USR1 $PPID; until [ -e out/STOP ]; do sleep 0.05; done; mkdir out/checkpoint-1""",
}


def test_the_slurm_script_asks_for_a_checkpoint_requeues_and_resumes(tmp_path):
    """Slurm's commands are stand-ins."""
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "recipe.yaml").touch()
    job = {"SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_ON_NODE": "8", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_ID": "7"}
    command = ["bash", BUNDLED / "launch" / "slurm.sh", "my recipe.yaml", "out", "--seed", "1"]
    for _ in range(3):
        environment = os.environ | job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=60)
    first, requeue, second = (line for line in (tmp_path / "calls").read_text().splitlines() if "hostnames" not in line)
    assert "--num_machines 2 --num_processes 16 --main_process_ip first" in first and requeue == "requeue 7"
    assert (first.partition("my recipe.yaml ")[2], second.partition("my recipe.yaml ")[2]) == (
        "--output_dir out --seed 1",
        "--output_dir out --resume --seed 1",
    )
    assert len(list(tmp_path.glob("out.unsaved-*/recipe.yaml"))) == 1
