import errno
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from launching import contents, log, summary, weights

from rlprm.errors import UserError
from rlprm.files.text import BUNDLED
from rlprm.runs.folder import RunFolder
from rlprm.trainers.rl.grpo import GRPOTrainer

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
        printed = rlprm("train", recipe, "--output_dir", "broken", *flags, status=status).err
    assert "update 4 is saved" in printed and "Traceback" not in printed
    assert signal.getsignal(signal.SIGINT) is handler and not Path("broken/final").exists()
    rlprm("train", "broken/recipe.yaml", "--resume")
    torch.testing.assert_close(weights("broken/final"), weights("whole/final"), atol=0, rtol=0)
    assert log("broken", "predictions") == log("whole", "predictions")
    assert [row["update"] for row in log("broken", "metrics")] == [row["update"] for row in log("whole", "metrics")]
    # Each launch has a folder of its own, whose name depends on the clock. The file in it is named by the run's id.
    assert len({file.name for file in Path("broken").glob("wandb/offline-run-*/run-*.wandb")}) == (status == 143)


def refuse(*_):
    raise UserError("The judge refused the key.")


SHORT = [*FLAGS[:4], "--trainer.save_steps", 1]
LONGER = ["train", "out/recipe.yaml", "--resume", "--trainer.max_steps", 4]


def test_a_run_that_is_going_cannot_be_resumed(recipe, rlprm, monkeypatch):
    def intrude(*_):
        with pytest.raises(UserError, match="Another process") as refusal, RunFolder(Path("out")).locked():
            pass
        refusals.append(refusal)

    refusals = []
    for update, command in (2, ["train", recipe, "--output_dir", "out", *SHORT]), (4, LONGER):
        at_update(monkeypatch, update, intrude)
        rlprm(*command)
    Path("out/STOP").touch()
    going = contents("out")
    with RunFolder(Path("out")).locked():
        assert "Another process is writing" in rlprm(*LONGER, status=2).err
    assert len(refusals) == 2 and contents("out") == going


def test_a_resume_that_fails_loses_no_result(recipe, rlprm, monkeypatch):
    rlprm("train", recipe, "--output_dir", "out", *SHORT)
    finished = contents("out")
    for step in (
        "rlprm.pipeline.train.rl.load_policy",
        "rlprm.trainers.rl.grpo.GRPOTrainer._generate_and_score_completions",
    ):
        with monkeypatch.context() as patch:
            patch.setattr(step, refuse)
            rlprm(*LONGER, status=2)
        assert contents("out") == finished

    with monkeypatch.context() as patch:
        at_update(patch, 4, refuse)
        rlprm(*LONGER, status=2)
    assert not Path("out/summary.json").exists()
    for name in ("summary.json", "predictions.jsonl"):
        assert Path("out/previous", name).read_bytes() == finished[Path("out", name)]
    rlprm("train", "out/recipe.yaml", "--resume")
    assert summary("out")["updates"] == 4 and not Path("out/previous").exists()


def test_a_resume_refuses_other_data(recipe, rlprm):
    rows = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "level": n} for n in range(4)]
    splits = {split: Path(f"{split}.json") for split in ("train", "validation", "eval")}
    for file in splits.values():
        file.write_text(json.dumps(rows))
    rlprm("train", recipe, "--output_dir", "out", *SHORT, *(f"--data.{split}={file}" for split, file in splits.items()))
    edits = [rows[::-1], rows[1:], *([rows[0] | {key: "7"}, *rows[1:]] for key in rows[0])]
    for split, edited in [*(("train", each) for each in edits), ("validation", edits[0]), ("eval", edits[0])]:
        splits[split].write_text(json.dumps(edited))
        assert f"`data.{split}" in rlprm(*LONGER, status=2).err
        splits[split].write_text(json.dumps(rows, indent=1))
    rlprm(*LONGER)

    state = json.loads((file := Path("out/checkpoint-4/trainer_state.json")).read_text())
    del state["stateful_callbacks"]["Handover"]  # as earlier releases wrote it
    file.write_text(json.dumps(state))
    rlprm(*LONGER)
    assert summary("out")["seconds_by_phase"]["rl"] > sum(row.get("step_time", 0) for row in log("out", "metrics")) > 0


def test_seconds_cover_every_launch(recipe, rlprm, monkeypatch):
    hours = []
    monkeypatch.setattr("rlprm.pipeline.train.logbook.perf_counter", lambda: 3600 * len(hours))
    for update in (1, 2, 3, 4):
        at_update(monkeypatch, update, lambda *_: hours.append(1))
    rlprm("train", recipe, "--output_dir", "out", *SHORT)
    rlprm(*LONGER)
    assert summary("out")["seconds"] == summary("out")["seconds_by_phase"]["rl"] == 4 * 3600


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
    environment = os.environ | job | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with RunFolder(tmp_path / "out").locked():
        assert subprocess.run(command, cwd=tmp_path, env=environment, timeout=60).returncode == 1
    for _ in range(3):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=60)
    first, requeue, second = (line for line in (tmp_path / "calls").read_text().splitlines() if "hostnames" not in line)
    assert "--num_machines 2 --num_processes 16 --main_process_ip first" in first and requeue == "requeue 7"
    assert (first.partition("my recipe.yaml ")[2], second.partition("my recipe.yaml ")[2]) == (
        "--output_dir out --seed 1",
        "--output_dir out --resume --seed 1",
    )
    assert len(list(tmp_path.glob("out.unsaved-*/recipe.yaml"))) == 1
