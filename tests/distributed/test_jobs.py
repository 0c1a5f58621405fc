"""Whole runs under real launchers."""

import shutil
import signal
import time
from itertools import product
from pathlib import Path

import pytest
import torch
from launching import WHOLE_MATRIX, accelerate_launch, launched, log, summary, two_machines, under, weights
from transformers import AutoModelForCausalLM

import rlprm as package

FIXTURE = Path(__file__).parents[1] / "fixtures" / "step_labels.jsonl"
BARE = [
    "--warm_start=null",
    "--data.validation=null",
    "--data.eval=null",
    "--trainer.eval_steps=null",
    "--output_dir=out",
]
FAULTS = """
import os, pathlib, signal, time

def fault(completions, how, rank, **_):
    if os.environ["RANK"] != str(rank):
        time.sleep(600)  # busy, and in no collective call
    time.sleep(1)
    pathlib.Path("failed").touch()
    if how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    raise KeyError("the real cause")
"""


def in_matrix(*values):
    return list(values) if WHOLE_MATRIX else []


@pytest.mark.slow
def test_two_machines_learn_what_one_process_does_with_trees_tools_and_a_prm(recipe, rlprm):
    flags = "--lora null --trainer.beta 0.1 --tree.chains 2 --rewards.variety.credit treerl --tools calculator"
    flags += " --trainer.optim sgd --trainer.max_grad_norm 0 --warm_start.examples 3 --resample_flat 1"
    with two_machines(
        recipe, "--output_dir", "two", *flags.split(), "--trainer.gradient_accumulation_steps", 1
    ) as pair:
        assert [launcher.finish() for launcher in pair] == [0, 0], pair[0].log[-4000:]
    assert rlprm("train", recipe, "--output_dir", "one", *flags.split()).err.count("Reusing") == 2
    assert ["Results:" in launcher.output for launcher in pair] == [True, False] and summary("two")["world_size"] == 2
    assert sum(launcher.log.count("Warm start: 100%") > 0 for launcher in pair) == 1

    assert log("two", "predictions") == log("one", "predictions")
    for two, one in zip(log("two", "rollouts"), log("one", "rollouts"), strict=True):
        assert [step["text"] for step in two["steps"]] == [step["text"] for step in one["steps"]]
        assert two["rewards"] == pytest.approx(one["rewards"], abs=0.02)
    start, one, two = (weights(f) for f in (summary("one")["starting_policy"], "one/final", "two/final"))
    moved, apart = (torch.cat([(one[n] - other[n]).flatten() for n in one]).norm() for other in (start, two))
    assert apart < 1e-3 * moved
    assert AutoModelForCausalLM.from_pretrained("two/final").config.vocab_size == 260


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "rank", "cause"),
    [("raises", 1, "the real cause"), ("killed", 0, "rank 0 vanished"), *in_matrix(("killed", 1, "rank 1 vanished"))],
)
def test_one_ranks_fault_ends_the_other_machines_job_with_its_cause(recipe, how, rank, cause, record_property):
    Path("faults.py").write_text(FAULTS)
    reward = f"[{{use: 'faults.py:fault', options: {{how: {how}, rank: {rank}}}}}]"
    with two_machines(recipe, *BARE, "--rewards", reward) as pair:
        assert all(launcher.finish(timeout=300) for launcher in pair)
    record_property("seconds", seconds := time.time() - Path("failed").stat().st_mtime)
    assert cause in pair[1 - rank].log and seconds < 60


EVERYTHING = (
    "--trainer.preset ppo --trainer.num_iterations 1 --trainer.beta 0.1 --trainer.activation_checkpointing true"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ("zero3", f"{EVERYTHING} --trainer.bf16 true"),
        *in_matrix(
            *((config, "--lora null --trainer.beta 0.1") for config in ("ddp", "zero2", "zero3", "zero3_offload"))
        ),
        *in_matrix(
            *((config, f"{EVERYTHING} --trainer.bf16 true") for config in ("single", "ddp", "zero2", "zero3_offload"))
        ),
    ],
)
def test_six_updates_equal_three_a_restart_and_three_more(recipe, rlprm, config, flags):
    recipe.write_text(recipe.read_text().replace("- outcome\n", "- outcome\n- sprm\n"))
    flags += " --trainer.max_steps 6 --trainer.save_steps 3 --trainer.lr_scheduler_type linear --warm_start null"
    flags += " --rewards.grounded_prm.prm.upkeep.every 2"
    accelerate_launch(*under(config), recipe, "--output_dir", "whole", *flags.split())
    shutil.copytree("whole", "broken", ignore=shutil.ignore_patterns("checkpoint-6", "final", "summary.json"))
    accelerate_launch(*under(config), "broken/recipe.yaml", "--resume")

    torch.testing.assert_close(weights("broken/final"), weights("whole/final"), atol=0, rtol=0)
    assert any(not torch.equal(w, weights("whole/final")[n]) for n, w in weights("whole/checkpoint-3").items())
    assert any(name.startswith("sprm.") for name in weights("whole/final"))
    for name in ("rollouts", "predictions"):
        assert log("broken", name) == log("whole", name)
    for key in ("update", "learning_rate", "num_tokens", "kl"):
        assert [row.get(key) for row in log("broken", "metrics")] == [row.get(key) for row in log("whole", "metrics")]
    first, *_, last = (row["kl"] for row in log("whole", "metrics") if "kl" in row)
    assert abs(first) < 1e-6 < abs(last)
    if config != "single":
        assert "another number of ranks" in rlprm("train", "whole/recipe.yaml", "--resume", status=2).err


@pytest.mark.parametrize("config", ["single", *in_matrix(pytest.param("zero3", marks=pytest.mark.slow))])
def test_sigterm_to_the_launcher_saves_a_checkpoint(recipe, config):
    flags = ["--rewards", "[mine.py:variety]", "--trainer.max_steps", "100000", "--trainer.save_steps", "100000"]
    with launched([*under(config), recipe, *BARE, *flags]) as (launcher,):
        while launcher.poll() is None and not log("out", "metrics"):
            time.sleep(0.1)
        launcher.send_signal(signal.SIGTERM)
        assert launcher.finish(timeout=120)
    update = log("out", "metrics")[-1]["update"]
    assert f"update {update} is saved" in launcher.log and Path(f"out/checkpoint-{update}/trainer_state.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "kind"), in_matrix(*product(["ddp", "zero3"], ["classifier", "judge"]), ("zero2", "judge"))
)
def test_the_command_trains_a_prm_under_a_launcher(tmp_path, encoder_folder, policy_folder, config, kind):
    flags = {
        "classifier": f"--backbone {encoder_folder} --batch_size 2",
        "judge": f"--backbone {policy_folder} --max_tokens 4 --sft.examples 8 --grpo.updates 1 --grpo.prompts 1",
    }
    arguments = ["prm", "train", FIXTURE, "--out", tmp_path / "prm", "--kind", kind, *flags[kind].split()]
    assert accelerate_launch(*under(config), "-m", "rlprm", *arguments).output.count("Saved in") == 1
    assert None not in package.load_scorer(tmp_path / "prm").score([package.read_labels(FIXTURE)[0].trace])[0].scores
