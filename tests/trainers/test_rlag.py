import json
import shutil
from pathlib import Path

import pytest
import torch
from launching import log, summary, weights
from tiny import causal_model

from rlprm.files.yaml import dump_yaml
from rlprm.models.attention import enable_sharing
from rlprm.models.logprobs import mean_logprobs
from rlprm.runs.folder import RunFolder
from rlprm.tasks.generated import quiz
from rlprm.trainers.supervised.rlag import RlagSettings, rlag_loss
from rlprm.types import Passage

FACTS = ["Zed = apple pie.", "Quo = blue moon. It is rare.", "Vex = cold tea.", "Jib: dry sand."]


@pytest.fixture
def rlag(tmp_path, policy_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("facts.csv").write_text("text\n" + "\n".join(FACTS))
    fields = {
        "extends": "fin_rlag",
        "model": policy_folder,
        "data": {split: {"source": "facts.csv"} for split in ("train", "validation", "eval")},
        "rlag": {"knowledge": "facts.csv", "learning_rate": 0.01},
        "trainer": {"bf16": False, "report_to": "none", "max_completion_length": 8},
    }
    Path("rlag.yaml").write_text(dump_yaml(fields))
    return "rlag.yaml"


def test_the_loss_is_the_papers_and_a_clipped_term_has_no_gradient():
    means = torch.tensor([-2.0, -0.1, -6.0], requires_grad=True)
    (loss := rlag_loss(means[0], list(means[1:]), RlagSettings())).backward()
    assert loss.item() == pytest.approx(0.2633, abs=1e-4) and means.grad[0] < 0 and not means.grad[1:].any()
    assert rlag_loss(means[0], [], RlagSettings()).item() == pytest.approx(1.9530, abs=1e-4)
    (gradient,) = torch.autograd.grad(rlag_loss(means[0], [means[1] - 1, means[2] + 3], RlagSettings()), means)
    assert gradient[1] == -gradient[2] < 0


def test_mean_logprobs_are_transformers_loss_packed_or_not():
    model, rows = causal_model(), [((1, 2, 3), (4, 5)), ((1, 2, 3), (4, 6, 7)), ((9,), (8,))]
    losses = [
        model(torch.tensor([first + second]), labels=torch.tensor([(-100,) * len(first) + second])).loss
        for first, second in rows
    ]
    torch.testing.assert_close(mean_logprobs(model, rows), -torch.stack(losses))
    enable_sharing(model)
    torch.testing.assert_close(mean_logprobs(model, rows), -torch.stack(losses))


def test_a_quiz_asks_for_each_definition_in_each_splits_own_words():
    passages = [Passage(str(n), text) for n, text in enumerate([*FACTS, "Prose that defines nothing."])]
    train, held_out = quiz(passages, "train"), quiz(passages, "eval")
    asked = {problem.query.question: problem.query.options[problem.reference.answer] for problem in train}
    assert asked["How is Quo defined?"] == "blue moon" and len(asked) == len(held_out) == 4
    assert all(len({*each.query.options.values()}) == 4 and each.query.question not in asked for each in held_out)


@pytest.mark.parametrize("objective", ["rlag", "passages"])
def test_training_lowers_the_loss_and_resumes_exactly(rlag, rlprm, objective):
    flags = ["--rlag.objective", objective, "--rlag.shards", 1]
    assert "closed-book" in rlprm("train", rlag, "--output_dir", "whole", "--rlag.passes", 4, *flags).out
    rows = log("whole", "metrics")
    assert [row["update"] for row in rows] == [1, 2, 3, 4] and rows[-1]["loss"] < rows[0]["loss"]
    assert summary("whole")["eval_size"] == 4 and "eval_accuracy" in rows[-1]

    rlprm("train", rlag, "--output_dir", "broken", "--rlag.passes", 2, *flags)
    shutil.rmtree("broken/final")
    rlprm("train", "broken/recipe.yaml", "--resume", "--rlag.passes", 4)
    torch.testing.assert_close(weights("broken/final"), weights("whole/final"), atol=0, rtol=0)
    assert log("broken", "metrics") == rows and log("broken", "predictions") == log("whole", "predictions")
    assert "past the last" in rlprm("train", "broken/recipe.yaml", "--resume", "--rlag.passes", 1, status=2).err
    assert log("broken", "predictions") == log("whole", "predictions")


def test_a_resume_that_cannot_go_on_leaves_the_run_as_it_was(rlag, rlprm, monkeypatch):
    shutil.copy("facts.csv", "known.csv")
    rlprm("train", rlag, "--output_dir", "out", "--rlag.passes", 1, "--rlag.knowledge", "known.csv")
    finished = {file: file.read_bytes() for file in Path("out").glob("*.*")}
    resume = ["train", "out/recipe.yaml", "--resume", "--rlag.passes", 2]
    with RunFolder(Path("out")).locked():
        assert "Another process is writing" in rlprm(*resume, status=2).err
    for file, key in (Path("facts.csv"), "data.train"), (Path("known.csv"), "rlag.knowledge"):
        file.write_text((text := file.read_text()).replace("apple", "plum"))
        assert f"`{key}` have changed" in rlprm(*resume, status=2).err
        file.write_text(text)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("rlprm.trainers.supervised.rlag.Rlag.learn", lambda *_: 1 / 0)
        rlprm(*resume)
    assert {file: file.read_bytes() for file in Path("out").glob("*.*")} == finished

    trained = summary("out")["seconds_by_phase"]["training"]
    rlprm("train", "out/recipe.yaml", "--resume")
    assert summary("out")["seconds_by_phase"]["training"] == trained > 0
    rlprm("report", "out")


def test_wandb_gets_the_summary_and_the_user_is_told_how_to_upload_it(rlag, rlprm, monkeypatch):
    summaries = []
    monkeypatch.setattr("wandb.sdk.wandb_summary.SummaryDict.update", lambda _, fields: summaries.append(fields))
    printed = rlprm("train", rlag, "--output_dir", "out", "--rlag.passes", 1, "--trainer.report_to", "wandb").out
    assert "wandb sync" in printed and summaries[-1]["accuracy_after"] == summary("out")["accuracy_after"]


def test_knowledge_that_no_question_retrieves_is_refused(rlag, rlprm):
    Path("other.md").write_text("Bananas ripen.")
    assert "nothing to learn" in rlprm("train", rlag, "--rlag.knowledge", "other.md", status=2).err


def test_questions_without_options_are_answered_by_writing_and_gold_is_not_used(rlag, rlprm):
    for name, answer in (("one", "pie"), ("other", "tea")):
        rows = [{"question": question, "answer": answer} for question in ("Zed?", "What is Vex?", "Unheard of?")]
        Path(f"{name}.json").write_text(json.dumps(rows))
        rlprm("train", rlag, "--output_dir", name, "--data.train", f"{name}.json", "--rlag.shards", 1)
    torch.testing.assert_close(weights("one/final"), weights("other/final"), atol=0, rtol=0)
    assert log("one", "metrics")[0]["questions"] == 2
