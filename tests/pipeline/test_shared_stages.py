"""Stages that several processes make together, and what the dry run says of their size."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch
from families import tokenizer_of
from launching import accelerate_launch, summary, under, weights
from tiny import causal_model

from rlprm.labelling.labeller import Labeller, LabelSettings
from rlprm.pipeline.labelling import Labelling
from rlprm.pipeline.loading import load_recipe
from rlprm.runs.storage import seconds_spent
from rlprm.trainers.supervised.prm import ClassifierTraining, untrained_prm


@pytest.fixture
def labelling(recipe, monkeypatch, tmp_path):
    """Five batches of one problem each."""
    monkeypatch.setenv("RLPRM_CACHE", str(tmp_path / "cache"))
    job = load_recipe(str(recipe), {})
    return Labelling(job.recipe, job.recipe.model, job.data.train, LabelSettings(method="corruptions", samples=96), [])


def test_two_workers_label_each_batch_once_and_write_what_one_does(labelling, monkeypatch):
    labelling.write(Path("one.jsonl"))
    both_began, batch, done = Barrier(2, timeout=60), Labeller.batch, []

    def in_step(self, problems, index):
        if index < 2:
            both_began.wait()
        done.append(index)
        return batch(self, problems, index)

    monkeypatch.setattr(Labeller, "batch", in_step)
    monkeypatch.setattr("rlprm.pipeline.labelling._note", lambda file, _: file.open("a").write("100\n"))
    with ThreadPoolExecutor(2) as workers:
        (folder,) = set(workers.map(Labelling.cached, [labelling] * 2))
    assert sorted(done) == [0, 1, 2, 3, 4] and seconds_spent(folder)["labels"] >= 500
    assert (folder / "labels.jsonl").read_bytes() == Path("one.jsonl").read_bytes()
    assert not list(folder.parent.glob("unfinished-*/*.jsonl"))


def test_batches_that_were_finished_out_of_turn_outlast_a_failure(labelling, monkeypatch):
    labelling.write(Path("one.jsonl"))
    batch, done, last_began = Labeller.batch, [], Barrier(2, timeout=60)

    def failing(self, problems, index):
        if index in (0, 4):
            last_began.wait()
            raise ZeroDivisionError
        return batch(self, problems, index)

    monkeypatch.setattr(Labeller, "batch", failing)
    with ThreadPoolExecutor(2) as workers:
        assert all(each.exception() for each in [workers.submit(labelling.write, Path("two.jsonl")) for _ in "ab"])
    monkeypatch.setattr(Labeller, "batch", lambda *given: done.append(given[2]) or batch(*given))
    labelling.write(Path("two.jsonl"))
    assert done == [0, 4] and Path("two.jsonl").read_bytes() == Path("one.jsonl").read_bytes()
    assert {file.name for file in Path().glob(".two*")} <= {".two.jsonl.lock"}


@pytest.mark.slow
def test_two_ranks_make_the_warm_start_labels_and_prm_that_one_does(recipe, rlprm, monkeypatch, tmp_path):
    flags = ["--trainer.max_steps", "1", "--prm_check", "null", "--rewards.grounded_prm.prm.training.batch_size", "2"]
    flags += ["--rewards.grounded_prm.prm.labels", "{method: corruptions, samples: 48}"]
    monkeypatch.setenv("RLPRM_CACHE", str(tmp_path / "two"))
    accelerate_launch(*under("zero3"), recipe, "--output_dir", "ranks", *flags)
    monkeypatch.setenv("RLPRM_CACHE", str(tmp_path / "one"))
    rlprm("train", recipe, "--output_dir", "alone", *flags)
    assert len({file.read_bytes() for file in tmp_path.glob("*/labels-*/labels.jsonl")}) == 1
    two, one = summary("ranks"), summary("alone")
    torch.testing.assert_close(weights(two["starting_policy"]), weights(one["starting_policy"]), atol=1e-4, rtol=0)
    torch.testing.assert_close(*(weights(run["prms"]["grounded_prm"]) for run in (two, one)), atol=2e-3, rtol=0)


def test_the_dry_run_counts_each_stages_rollouts(recipe, rlprm):
    labels = "{method: monte_carlo, samples: 2, monte_carlo: {completions: 4}}"
    said = rlprm("train", recipe, "--dry-run", "--rewards.grounded_prm.prm.labels", labels).out
    # 5 problems have 2 solutions of 8 steps. Each has 7 prefixes of its own, and shares the empty one.
    assert "a solution: 310 rollouts, of up to 4,960 tokens" in said
    assert "RL: 16 rollouts, of up to 256 tokens" in said and "Evaluation: 10 rollouts" in said


def test_a_model_that_would_think_past_the_limit_is_refused(recipe, rlprm):
    tokenizer = tokenizer_of("qwen3")
    for part in (tokenizer, causal_model("qwen3", len(tokenizer))):
        part.save_pretrained("thinker")
    command = ["train", recipe, "--model", "thinker", "--warm_start", "null", "--rewards", "[mine.py:variety]"]
    assert "thinks before it answers" in rlprm(*command, status=2).err
    rlprm(*command, "--trainer.chat_template_kwargs", json.dumps({"enable_thinking": False}))


def test_a_prm_that_deepspeed_will_cast_is_loaded_in_half_the_memory(policy_folder, monkeypatch):
    settings = ClassifierTraining(backbone=policy_folder, bf16=True)
    assert untrained_prm([], settings).model.dtype == torch.float32
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    assert untrained_prm([], settings).model.dtype == torch.bfloat16
