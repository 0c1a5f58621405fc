import json
from pathlib import Path

import pytest
from tiny import save_guessing_policy

from rlprm.experiments.ablation.design import Design, Run
from rlprm.metrics.solutions import Solution, evaluate_solutions
from rlprm.pipeline.train.prm_check import fault_of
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


def test_one_that_does_not_stops_the_run_before_any_update(train):
    said = train(lambda right: 1 - right, status=2).err
    assert "no better than chance" in said and "prm.labels" in said
    assert Path("run/prm_check.json").exists() and not Path("run/rollouts.jsonl").exists()
    assert "than chance" in train(lambda right: 1 - right, "--prm_check.stop", "false", "--output_dir", "anyway").err
    assert Path("anyway/summary.json").exists()
    train(lambda right: 1 - right, "--output_dir", "anyway", "--resume", "--trainer.max_steps", 3)  # with no check


def test_in_an_ablation_a_poor_prm_is_a_finding(recipe):
    design = Design(
        str(recipe), {"budget.tokens": 9, "ablation.arms": {"prm": {}, "outcome": {"rewards": ["outcome"]}}}
    )
    assert design.recipe(Run("prm", 0), {}).prm_check.stop is False


@pytest.mark.parametrize(
    ("prm", "majority", "fault"),
    [(20, 20, None), (17, 18, None), (15, 20, "worse than the majority"), (12, 5, "no better than chance")],
)
def test_a_prm_must_clearly_beat_chance_and_clearly_trail_no_baseline(prm, majority, fault):
    """Of 20 questions, each ranks so many the right way round."""
    found = [
        Solution(str(n), right, score=right == (n < prm), length=0, majority=right == (n < majority))
        for n in range(20)
        for right in (True, False)
    ]
    said = fault_of("prm", evaluate_solutions(found))
    assert fault in said if fault else said is None


def test_too_few_mixed_questions_are_no_finding(train):
    assert "is not checked" in train(lambda right: 1 - right, "--prm_check.problems", 3).err
