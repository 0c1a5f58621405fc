import json
from pathlib import Path

import pytest

from rlprm import load_scorer, read_labels, read_problems
from rlprm.labelling import labeller
from rlprm.runs.folder import RunFolder

FIXTURE = Path(__file__).parents[1] / "fixtures" / "step_labels.jsonl"


@pytest.fixture
def labels(rlprm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seed in (("train", 0), ("other", 1)):
        flags = f"--out {name}.jsonl --method corruptions --problems 12 --samples 2 --seed {seed} --data.train.size 12"
        assert "24 traces" in rlprm("prm", "label", "finance", *flags.split()).out
    return "train.jsonl"


def test_from_labels_to_a_calibrated_prm_its_scores_and_its_choices(rlprm, labels, encoder_folder):
    Path("docs").mkdir()
    Path("docs/ratios.md").write_text("# Quick assets\nCurrent assets less inventory.")
    training = ["prm", "train", labels, "--out", "prm", "--knowledge", "docs", "--backbone", encoder_folder]
    rlprm(*training)
    assert "is in use" in rlprm(*training, status=2).err

    raw = json.loads(rlprm("prm", "eval", labels, "--prm", "prm", "--json").out)
    Path("scores.jsonl").write_text(rlprm("prm", "score", labels, "--prm", "prm", "--json").out)
    given = json.loads(rlprm("prm", "eval", labels, "--scores", "scores.jsonl", "--json").out)
    assert given["brier"] == pytest.approx(raw["brier"], abs=0.01) and raw["by_domain"]["finance"]["traces"] == 24
    assert given["auroc_pooled"] == pytest.approx(raw["auroc_pooled"], abs=0.01) and raw["solutions"] == 24

    flags = "--prm prm --calibrate-on other.jsonl --calibration isotonic --plot plot.png"
    assert "By error:" in rlprm("prm", "eval", labels, *flags.split()).out
    assert load_scorer("prm").calibration.points and Path("plot.png").read_bytes()[1:4] == b"PNG"

    shown = rlprm("prm", "score", "--prm", "prm", "--question", "Quick assets?", "--step", "a\x1b[2J").out
    assert "[ratios.md:1] Quick assets: Current" in shown and "\x1b" not in shown

    Path("chosen.jsonl").write_text(rlprm("prm", "select", labels, "--prm", "prm", "--top", 3).out)
    chosen, by_id = read_problems("chosen.jsonl"), {item.id: item for item in read_labels(labels)}
    totals = [problem.columns["prm_score"] for problem in chosen]
    assert len(chosen) == 3 and totals == sorted(totals, reverse=True)
    assert all(by_id[p.id].outcome and by_id[p.id].trace.steps == p.reference.solution for p in chosen)

    rlprm("prm", "sheet", labels, "--out", "sheet.csv", "--steps", 9)
    assert "File exists" in rlprm("prm", "sheet", labels, "--out", "sheet.csv", status=2).err
    Path("sheet.csv").write_text(Path("sheet.csv").read_text().replace(",,\n", ",right,\n"))
    marked = json.loads(rlprm("prm", "eval", labels, "--prm", "prm", "--sheet", "sheet.csv", "--json").out)
    assert (marked["steps"], marked["wrong_steps"], marked["f1"]) == (9, 0, None)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "a", "scores": [0.9]}], "1 traces have no scores, such as '7'"),
        ([{"id": "b", "scores": [0.9]}], "line 1: the id 'b' is not among"),
        ([{"id": "a", "scores": [0.9]}] * 2, "line 2: the id 'a' is repeated"),
        ([{"id": "a", "scores": [0.9, 0.1]}], "2 scores for 1 steps"),
        ([{"id": "a", "scores": [90]}], "no probability"),
    ],
)
def test_scores_that_do_not_fit_the_labels_are_refused(rlprm, tmp_path, rows, message):
    labels = [{"id": name, "problem": "q", "steps": ["s"], "label": -1} for name in ("a", 7)]
    for name, content in (("labels", labels), ("scores", rows)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, content)))
    assert message in rlprm("prm", "eval", tmp_path / "labels", "--scores", tmp_path / "scores", status=2).err


@pytest.mark.parametrize("method", ["monte_carlo", "consensus", "fin_prm", "exact"])
def test_labelling_resumes_to_the_same_file(recipe, rlprm, policy_folder, monkeypatch, method):
    monkeypatch.setattr(labeller, "SAMPLED_TOGETHER", 4)
    flags = f"--method {method} --samples 2 --monte_carlo.completions 2 --warm_start null".split()
    flags += f"--judge.model {policy_folder} --judge.max_tokens 2".split() * (method in ("consensus", "fin_prm"))
    rlprm("prm", "label", recipe, "--out", "whole.jsonl", *flags)
    whole = Path("whole.jsonl").read_text()
    assert [item.about["labelling"]["method"] for item in read_labels("whole.jsonl")] == [method] * 10

    Path("torn.jsonl").write_text(whole[: len(whole) * 13 // 20])
    assert "has 4 of the 10" in rlprm("prm", "label", recipe, "--out", "torn.jsonl", *flags).err
    assert Path("torn.jsonl").read_text() == whole
    assert "something other" in rlprm("prm", "label", recipe, "--out", "torn.jsonl", *flags, "--seed", 1, status=2).err
    assert Path("torn.jsonl").read_text() == whole


def test_a_recipe_trains_a_causal_prm_on_its_own_policys_labelled_rollouts(recipe, rlprm, policy_folder, monkeypatch):
    prm = {"labels": {"method": "exact", "samples": 2}, "training": {"backbone": policy_folder}}
    refused = rlprm("train", recipe, "--output_dir", "no", "--rewards.grounded_prm.prm", json.dumps(prm), status=2)
    assert "0 are right" in refused.err  # a random policy writes no right step

    monkeypatch.setattr("rlprm.trainers.supervised.prm.check_classes", lambda *_: None)
    rlprm("train", recipe, "--output_dir", "out", "--rewards.grounded_prm.prm", json.dumps(prm))
    folder = json.loads(Path("out/summary.json").read_text())["prms"]["grounded_prm"]
    assert load_scorer(folder).kind == "causal"
    assert "rewards/grounded_prm/mean" in next(iter(RunFolder(Path("out")).read("metrics.jsonl")))


def test_a_judge_is_trained_on_critiques_then_verdicts(rlprm, policy_folder, tmp_path):
    flags = f"--kind judge --backbone {policy_folder} --max_tokens 4 --sft.examples 4 --grpo.updates 1 --grpo.prompts 1"
    printed = rlprm("prm", "train", FIXTURE, "--out", tmp_path / "judge", *flags.split())
    assert "Warm start" in printed.err and "Judge" in printed.err and not (tmp_path / "judge" / "sft").exists()
    traces = [item.trace for item in read_labels(FIXTURE)[:1]]
    (trained,) = load_scorer(tmp_path / "judge").score(traces)
    assert trained.scores != load_scorer({"judge": {"model": policy_folder, "max_tokens": 4}}).score(traces)[0].scores


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("label finance --out x", "'model' is missing"),
        ("label finance --out x --method judge", "need it"),
        ("label finance --out x --model m --monte_carlo.completion 2", "Did you mean 'completions'?"),
        (f"train {FIXTURE} --out x --epoch 2", "Did you mean 'epochs'?"),
        (f"eval {FIXTURE}", "either --prm or --scores"),
        (f"eval {FIXTURE} --prm absent", "is not a PRM"),
        ("score --prm p --question q", "at least one --step"),
        ("serve p --limits.max_byte 2", "Did you mean 'max_bytes'?"),
    ],
)
def test_mistakes(rlprm, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    assert message in rlprm("prm", *command.split(), status=2).err


def test_one_right_step_trains_no_prm_of_any_kind(recipe, rlprm):
    Path("one.jsonl").write_text(json.dumps({"question": "q", "steps": ["a"], "labels": [True]}))
    Path("notes.md").write_text("A note.")
    train = ["prm", "train", "one.jsonl", "--out", "prm", "--backbone", "absent", "--knowledge", "notes.md", "--kind"]
    commands = [[*train, kind] for kind in ("classifier", "judge", "agent")]
    commands.append(["train", recipe, "--dry-run", "--rewards.grounded_prm.prm.labels", "one.jsonl"])
    assert all("1 are right and 0 wrong" in rlprm(*command, status=2).err for command in commands)
    assert not Path("prm").exists()


def test_a_file_of_labels_grows_with_its_questions_and_is_refused_if_one_has_changed(rlprm, policy_folder, tmp_path):
    def label(*answers, status=0):
        (tmp_path / "q.jsonl").write_text("\n".join(json.dumps({"question": "q", "answer": a}) for a in answers))
        flags = f"--out {tmp_path}/out --model {policy_folder} --method outcome --trainer.max_completion_length 4"
        return rlprm("prm", "label", tmp_path / "q.jsonl", *flags.split(), status=status)

    assert "8 traces" in label(1, 2).out and "12 traces" in label(1, 2, 3).out
    assert "something other" in label(1, 5, 3, status=2).err
