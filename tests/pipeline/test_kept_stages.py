"""A run holds its own warm start and PRMs, and needs neither the cache nor the training file to be used."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import contents, log, summary, weights

from rlprm.tasks.finance import FinanceSettings, generate_problems
from rlprm.tasks.readers import problem_to_row

OWN_FILES = ["--data.train", "train.jsonl", "--data.validation", "null", "--data.eval.size", 2]
OWN_FILES += ["--rewards.grounded_prm.prm.knowledge", "facts.md"]
OWN_FILES += ["--rewards.grounded_prm.credit", "survivor"]  # it leaves the random policy writing whole steps
ASK = ["--question", "What is the quick ratio?", "--search.methods", "beam", "--search.n", 2]
SCORE = ["prm", "score", "--question", "Quick ratio?", "--step", "Quick ratio = 6 / 2 = 3", "--prm"]


def write_problems(file, count):
    problems = generate_problems(FinanceSettings(years=1, figures="digits"), "train", count)
    Path(file).write_text("".join(json.dumps(problem_to_row(each)) + "\n" for each in problems))


@pytest.fixture
def project(recipe, monkeypatch, tmp_path):
    monkeypatch.setenv("RLPRM_CACHE", str(tmp_path / "cache"))
    write_problems("train.jsonl", 4)
    Path("facts.md").write_text("Quick ratio = cash / debts")
    return [recipe, *OWN_FILES]


def trail(rlprm, run, *flags):
    """Its steps and scores, without the seconds; and the log."""
    printed = rlprm("search", run, *ASK, *flags)
    return printed.out.rpartition("scorer tokens")[0], printed.err


def test_a_run_shows_its_own_prms_scores_wherever_it_is(project, rlprm):
    rlprm("train", *project, "--output_dir", "run")
    (first, _), scores = trail(rlprm, "run"), rlprm(*SCORE, "run").out
    assert "cash / debts" in first and rlprm(*SCORE, next(Path("cache").glob("prm-*/"))).out == scores

    write_problems("train.jsonl", 5)
    Path("facts.md").write_text("Quick ratio = sales / debts")
    assert trail(rlprm, "run")[0] == first
    other, said = trail(rlprm, "run", "--rewards.grounded_prm.prm.training.traces", 24)
    assert "sales / debts" in other and "holds no such PRM" in said

    Path("train.jsonl").rename("test.jsonl")
    Path("facts.md").unlink()
    shutil.rmtree("cache")
    Path("run").rename("moved")
    assert trail(rlprm, "moved")[0] == first and rlprm(*SCORE, "moved").out == scores
    assert "test: 5 problems" in rlprm("eval", "moved", "--data", "test.jsonl", "--samples", 0).out
    assert not [*Path("cache").glob("prm-*")]

    labels = Path(__file__).parents[1] / "fixtures" / "step_labels.jsonl"
    assert "AUROC" in rlprm("prm", "eval", labels, "--prm", "moved").out
    assert "Calibrate a copy" in rlprm("prm", "eval", labels, "--prm", "moved", "--calibrate-on", labels, status=2).err


def test_a_moved_run_resumes_exactly_without_the_cache_and_keeps_its_copies(project, rlprm):
    flags = ["--trainer.beta", 0.1, "--trainer.save_steps", 1, "--trainer.lr_scheduler_type", "constant"]
    rlprm("train", *project, *flags, "--output_dir", "whole")
    rlprm("train", *project, *flags, "--output_dir", "run", "--trainer.max_steps", 1)
    seconds = summary("run")["prm_seconds"]
    shutil.rmtree("cache")
    Path("facts.md").unlink()
    Path("run").rename("moved")
    copies = {file: file.stat().st_mtime_ns for file in contents("moved/stages")}

    rlprm("train", "moved/recipe.yaml", "--resume", "--trainer.max_steps", 2)
    torch.testing.assert_close(weights("moved/final"), weights("whole/final"), atol=0, rtol=0)
    assert log("moved", "rollouts") == log("whole", "rollouts") and summary("moved")["prm_seconds"] == seconds
    assert {file: file.stat().st_mtime_ns for file in contents("moved/stages")} == copies
    assert not Path("cache").exists()


def test_a_moved_search_goes_on_with_its_own_policy_and_scorer(project, rlprm):
    rlprm("search", *project, "--search.methods", "beam", "--search.n", 2, "--output_dir", "out")
    whole, (first, _) = log("out", "answers"), trail(rlprm, "out")
    Path("out/answers.jsonl").write_text(json.dumps(whole[0]) + "\n")
    for file in ("train.jsonl", "facts.md", "out/summary.json"):
        Path(file).unlink()
    shutil.rmtree("cache")
    Path("out").rename("moved")
    rlprm("search", "moved", "--resume")
    again, before = (
        [step["score"] for row in rows for step in row["steps"]] for rows in (log("moved", "answers"), whole)
    )
    assert len(again) > 1 and again == pytest.approx(before, abs=1e-5)
    assert trail(rlprm, "moved")[0] == first


def test_a_run_without_copies_uses_the_prm_that_its_summary_names_or_warns(project, rlprm):
    rlprm("train", *project, "--output_dir", "run", "--warm_start", "null")
    (first, _), cached = trail(rlprm, "run"), next(Path("cache").resolve().glob("prm-*/"))
    shutil.rmtree("run/stages")
    Path("run/summary.json").write_text(json.dumps(summary("run") | {"prms": {"grounded_prm": str(cached)}}))
    write_problems("train.jsonl", 5)
    found, said = trail(rlprm, "run")
    assert found == first and "holds no such PRM" not in said

    rlprm("train", *project, "--output_dir", "named", "--warm_start", "null", "--rewards.2.prm.path", cached)
    assert not Path("named/stages").exists()

    shutil.rmtree(cached)
    assert "has no PRMs" in rlprm(*SCORE, "run", status=2).err
    assert "holds no such PRM" in trail(rlprm, "run")[1]


def test_a_run_that_fails_after_its_stages_gives_its_folder_back(project, rlprm):
    flags = ["--output_dir", "out", "--rewards.2.prm.training.backbone", "/absent"]
    assert "Cannot load the model" in rlprm("train", *project, *flags, status=2).err
    assert [*Path("cache").glob("warm-start-*/")] and not [*Path("out").iterdir()]
