import json
from pathlib import Path

import pytest
from tiny import save_guessing_policy

from rlprm.experiments.ablation.design import Design, Run
from rlprm.metrics.solutions import evaluate_solutions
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
    assert "worse than the majority baseline" in said and "prm.labels" in said
    assert Path("run/prm_check.json").exists() and not Path("run/rollouts.jsonl").exists()
    assert "worse than" in train(lambda right: 1 - right, "--prm_check.stop", "false", "--output_dir", "anyway").err
    assert Path("anyway/summary.json").exists()
    train(lambda right: 1 - right, "--output_dir", "anyway", "--resume", "--trainer.max_steps", 3)  # with no check


def test_in_an_ablation_a_poor_prm_is_a_finding(recipe):
    design = Design(
        str(recipe), {"budget.tokens": 9, "ablation.arms": {"prm": {}, "outcome": {"rewards": ["outcome"]}}}
    )
    assert design.recipe(Run("prm", 0), {}).prm_check.stop is False


@pytest.mark.parametrize(
    ("own", "length", "majority", "fault"),
    [(1, 0.5, 1, None), (0.8, 0.9, 0.7, "worse than the length"), (0.5, 0.5, 0.4, "no better than chance")],
)
def test_a_tie_passes_unless_it_is_at_chance(own, length, majority, fault):
    metrics = evaluate_solutions([]) | {"mixed_questions": 8, "auroc_within_question": own}
    for name, auroc in {"length": length, "majority": majority}.items():
        metrics["baselines"][name]["auroc_within_question"] = auroc
    assert fault in fault_of("prm", metrics) if fault else fault_of("prm", metrics) is None


def test_too_few_mixed_questions_are_no_finding(train):
    assert "is not checked" in train(lambda right: 1 - right, "--prm_check.problems", 3).err
