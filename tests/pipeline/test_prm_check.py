import json
from pathlib import Path

import pytest
from tiny import save_guessing_policy

from rlprm.rewards.process import ProcessReward
from rlprm.types import Verdict


@pytest.fixture
def train(recipe, rlprm, tmp_path, monkeypatch):
    """A run whose PRM scores a rollout by `belief(is_right)`."""
    rows = [{"question": f"Pick {n}.", "answer": 1} for n in range(24)]
    Path("q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    fixed = ["--model", save_guessing_policy(tmp_path / "guesser"), "--warm_start", "null", "--output_dir", "run"]
    fixed += [
        "--data.train",
        "q.jsonl",
        "--data.validation",
        "null",
        "--data.eval",
        "null",
        "--trainer.eval_steps",
        "null",
    ]
    fixed += ["--rewards", "[outcome, report_prm]"]

    def run(belief, *flags, status=0):
        def score(_, groups):
            rollouts = [rollout for group in groups for rollout in group.rollouts]
            return [Verdict((belief(rollout.text.endswith("A: 1")),) * len(rollout.step_texts)) for rollout in rollouts]

        monkeypatch.setattr(ProcessReward, "score", score)
        return rlprm("train", recipe, *fixed, *flags, status=status)

    return run


def test_a_prm_that_beats_the_baselines_trains_and_its_figures_are_kept(train):
    train(float)
    found = json.loads(Path("run/prm_check.json").read_text())["report_prm"]
    assert found["auroc_within_question"] == 1 and found["baselines"]["length"]["auroc_within_question"] < 1


def test_one_that_does_not_stops_the_run_and_leaves_its_folder_free(train):
    said = train(lambda right: 1 - right, status=2).err
    assert "no better than length and majority" in said and "prm.labels" in said and not any(Path("run").iterdir())
    assert "no better than" in train(lambda right: 1 - right, "--prm_check.stop", "false").err
    assert Path("run/summary.json").exists()


def test_too_few_mixed_questions_are_no_finding(train):
    assert "is not checked" in train(lambda right: 1 - right, "--prm_check.problems", 3).err
