import json
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from launching import accelerate_launch, log, summary, weights
from peft import AutoPeftModelForCausalLM

from rlprm.experiments.ablation.runner import measurements
from rlprm.files.text import BUNDLED
from rlprm.runs import tracking
from rlprm.runs.folder import RunFolder
from rlprm.trainers.rl.grpo import GRPOTrainer


def test_a_run_leaves_a_whole_folder_and_its_recipe_repeats_it_from_the_cache(recipe, rlprm, tmp_path):
    sets = "[{source: finance, size: 5, name: main}, {source: finance, size: 3, name: few}]"
    printed = rlprm("train", recipe, "--output_dir", "first", "--data.eval", sets, "--trainer.report_to", "wandb").out
    assert "before RL" in printed and f"Results: {tmp_path / 'first'}" in printed and "wandb sync" in printed
    assert "loss" not in printed

    first = summary("first")
    assert (first["eval_size"], first["eval_sets"]["few"]["eval_size"], first["world_size"]) == (5, 3, 1)
    rollouts = log("first", "rollouts")
    assert len(rollouts) == 16 and first["sampled_tokens"] == sum(row["tokens"] for row in rollouts)
    scored = [step for row in rollouts for step in row["steps"] if step["scores"]]
    assert scored and all(step["evidence"]["grounded_prm"] for step in scored)
    assert [row["update"] for row in log("first", "metrics")] == [1, 2, 2]
    (table,) = Path("first").glob("wandb/offline-run-*/files/media/table/rollouts*")
    assert len(json.loads(table.read_text())["data"]) == 8
    assert AutoPeftModelForCausalLM.from_pretrained("first/final").peft_config["default"].r == 16
    assert weights("first/best").keys() == weights("first/final").keys()

    assert "is in use" in rlprm("train", recipe, "--output_dir", "first", status=2).err
    assert rlprm("train", "first/recipe.yaml").err.count("Reusing") == 2
    (second,) = Path("runs").iterdir()
    assert log(second, "rollouts") == rollouts
    assert summary("first") == first


PPO = "--trainer.preset ppo --trainer.num_iterations 1 --tools calculator"
TREES = "--tree.chains 2 --tree.budget 40 --rewards.variety.credit treerl"


@pytest.mark.parametrize("flags", ["--trainer.beta 0.1", f"--lora null --trainer.beta 0.1 {TREES}", PPO])
def test_six_updates_equal_three_a_restart_and_three_more(recipe, rlprm, monkeypatch, flags):
    common = f"--trainer.max_steps 6 --trainer.save_steps 3 --trainer.lr_scheduler_type linear {flags}".split()
    rlprm("train", recipe, "--output_dir", "whole", *common)

    generate = GRPOTrainer._generate_and_score_completions
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(GRPOTrainer, generate.__name__, lambda self, n: generate(self, n) if n < 4 else 1 / 0)
        rlprm("train", recipe, "--output_dir", "broken", *common)
    assert "`seed` differs" in rlprm("train", "broken/recipe.yaml", "--resume", "--seed", 1, status=2).err
    rlprm("train", "broken/recipe.yaml", "--resume")
    rlprm("train", "broken/recipe.yaml", "--resume")  # with nothing left to do
    assert summary("broken")["sampled_tokens"] == summary("whole")["sampled_tokens"]

    torch.testing.assert_close(weights("broken/final"), weights("whole/final"), atol=0, rtol=0)
    assert any(not torch.equal(w, weights("whole/final")[n]) for n, w in weights("whole/checkpoint-3").items())
    for name in ("rollouts", "predictions"):
        assert log("broken", name) == log("whole", name)
    for key in ("update", "learning_rate", "num_tokens", "kl"):
        assert [row.get(key) for row in log("broken", "metrics")] == [row.get(key) for row in log("whole", "metrics")]


def test_resuming_never_starts_over(recipe, rlprm):
    assert "no checkpoint" in rlprm("train", recipe, "--resume", "--output_dir", "empty", status=2).err
    assert "needs the run's folder" in rlprm("train", recipe, "--resume", status=2).err


def test_a_run_that_cannot_start_gives_its_folder_back(recipe, rlprm):
    assert "Cannot load the model" in rlprm("train", recipe, "--output_dir", "out", "--model", "/absent", status=2).err
    assert not list(Path("out").iterdir())


def test_best_is_the_best_on_validation_and_patience_stops_the_run(recipe, rlprm, monkeypatch):
    accuracies = iter([0.2, 0.6, 0.6, 0.4])
    monkeypatch.setattr("rlprm.trainers.rl.grpo.summarise_predictions", lambda _: {"accuracy": next(accuracies)})
    flags = "--trainer.max_steps 9 --trainer.eval_steps 1 --trainer.save_steps 2 --early_stopping_patience 2"
    rlprm("train", recipe, "--output_dir", "out", *flags.split())
    assert summary("out")["updates"] == 4
    assert summary("out")["best"] == {"update": 2, "validation_accuracy": 0.6}
    torch.testing.assert_close(weights("out/best"), weights("out/checkpoint-2"), atol=0, rtol=0)


def test_a_stalled_run_reports_as_usual_and_resumes_to_the_end_of_its_budget(recipe, rlprm, monkeypatch):
    monkeypatch.setattr("rlprm.trainers.callbacks.alarms.WINDOW", {"groups": 4})
    flags = "--rewards [outcome] --warm_start null --budget.updates 5 --budget.validations 1"
    printed = rlprm("train", recipe, "--output_dir", "out", *flags.split())
    stopped = summary("out")
    assert "at update 2, with nothing to learn from" in stopped["stalled"] and stopped["stalled"] in printed.out
    assert stopped["accuracy_after"] == 0 and stopped["best"]["update"] == 2 and weights("out/final")
    assert measurements(RunFolder(Path("out")))["stalled"] == stopped["stalled"]
    rlprm("train", "out/recipe.yaml", "--resume", "--stop_when_stalled", "false")
    assert (summary("out")["updates"], summary("out")["stalled"]) == (5, None)


@pytest.mark.parametrize(("logged_in", "mode"), [(True, "online"), (False, "offline")])
def test_wandb_is_online_only_when_logged_in_and_never_prompts(monkeypatch, logged_in, mode):
    monkeypatch.setattr(tracking.wandb, "setup", lambda: SimpleNamespace(settings=SimpleNamespace(mode="online")))
    monkeypatch.setattr(tracking.wandb, "login", lambda prompt, **_: pytest.fail("prompted") if prompt else logged_in)
    assert tracking._mode() == mode


@pytest.mark.slow
def test_the_quick_start_runs_on_the_real_models(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # spinning threads crawl while another test holds a core
    small = (
        "--data.validation null --data.eval.size 4 --warm_start.examples 8 --warm_start.epochs 1 --trainer.max_steps 1 "
        "--warm_start.batch_size 1 --trainer.gradient_accumulation_steps 1 --trainer.max_completion_length 64 "
        "--rewards.grounded_prm.prm.training.traces 16"
    )
    done = accelerate_launch(BUNDLED / "recipes" / "fin_grpo.yaml", "--output_dir", tmp_path, *small.split())
    assert done.output.startswith("Held-out accuracy on finance: 4 problems")
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2
    assert summary(tmp_path)["threads"] >= min(psutil.cpu_count(logical=False), allowed, 2)
    (update,) = log(tmp_path, "metrics")
    assert 0 < update["rewards/grounded_prm/mean"] < 1 and update["entropy"] > 0
    assert any("=" in row["completion"] for row in log(tmp_path, "predictions"))
