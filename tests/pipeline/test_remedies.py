import errno
import json
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors import SafetensorError

from rlprm.errors import UserError
from rlprm.pipeline.train import rl
from rlprm.runs.folder import RunFolder
from rlprm.trainers.rl.grpo import GRPOTrainer

PLAIN = ["--rewards", "[mine.py:variety]", "--warm_start", "null"]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Fee?"}]


@pytest.fixture
def base_model(policy_folder, tmp_path):
    return shutil.copytree(policy_folder, tmp_path / "base", ignore=shutil.ignore_patterns("chat_template*"))


def test_prompts_without_answers_train_and_need_a_chat_template_if_they_are_conversations(recipe, rlprm, base_model):
    Path("chats.jsonl").write_text(json.dumps({"prompt": CHAT}))
    data = ["--data", "{train: {source: chats.jsonl, columns: {answer: null}}}"]
    assert "Results:" in rlprm("train", recipe, *PLAIN, *data).out
    assert "has no gold answer" in rlprm("train", recipe, *PLAIN, *data, "--rewards", "[outcome]", status=2).err
    assert "chat_template.jinja" in rlprm("train", recipe, *PLAIN, *data, "--model", base_model, status=2).err
    assert "prompted in plain text" in rlprm("train", recipe, *PLAIN, "--model", base_model).err


def test_weights_that_cannot_fit_are_refused_before_they_load(recipe, rlprm, monkeypatch):
    monkeypatch.setattr(rl, "_capacity", lambda: 1000)
    assert "Choose a smaller model" in rlprm("train", recipe, *PLAIN, status=2).err


def test_running_out_of_memory_names_what_to_lower(recipe, rlprm, monkeypatch):
    monkeypatch.setattr(GRPOTrainer, "training_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "out of memory. Lower trainer.per_device" in rlprm("train", recipe, *PLAIN, status=1).err


@pytest.mark.parametrize("command", ["audit", "eval"])
def test_a_full_disk_stops_any_command_with_a_remedy(recipe, rlprm, monkeypatch, command):
    monkeypatch.setattr(RunFolder, "append", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert "the disk is full. Free some" in rlprm(command, recipe, *PLAIN, status=1).err


def test_a_disk_that_fills_while_weights_are_saved_is_explained(recipe, rlprm, monkeypatch):
    full = SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")
    monkeypatch.setattr("peft.PeftModel.save_pretrained", Mock(side_effect=full))
    assert "the disk is full" in rlprm("train", recipe, "--warm_start.examples", 1, status=1).err


@pytest.mark.parametrize(
    ("command", "held", "resumes"),
    [
        ("train", "checkpoint-1/trainer_state.json", True),
        ("train", "recipe.yaml", False),
        ("train", "answers.jsonl", False),
        ("audit", "checkpoint-1/trainer_state.json", False),
    ],
)
def test_a_folder_in_use_is_offered_for_resuming_only_if_that_can_work(recipe, rlprm, command, held, resumes):
    Path("taken", held).parent.mkdir(parents=True)
    Path("taken", held).touch()
    said = rlprm(command, recipe, *PLAIN, "--output_dir", "taken", status=2).err
    assert "Choose another output_dir" in said and ("--resume" in said) == resumes and "remove" not in said


@pytest.mark.parametrize("name", ["fin_grpo", "fin_rlag"])
def test_a_tracker_that_is_not_installed_is_refused_by_the_dry_run(rlprm, monkeypatch, name):
    monkeypatch.setattr("transformers.integrations.integration_utils.is_mlflow_available", lambda: False)
    assert "not installed" in rlprm("train", name, "--dry-run", "--trainer.report_to", "mlflow", status=2).err


def test_an_error_prints_no_traceback_under_wandb(recipe, rlprm, monkeypatch):
    monkeypatch.setattr(GRPOTrainer, "training_step", Mock(side_effect=UserError("The judge refused the key.")))
    said = rlprm("train", recipe, *PLAIN, "--trainer.report_to", "wandb", status=2).err
    assert "refused the key" in said and "Traceback" not in said


def test_a_missing_model_or_extra_names_its_remedy(recipe, rlprm, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "hf auth login" in rlprm("train", recipe, *PLAIN, "--model", "no/such-model", status=2).err
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    dense = ["--rewards.grounded_prm.prm.training.evidence.retrieval", "dense", "--warm_start", "null"]
    assert "Install rlprm[dense]" in rlprm("train", recipe, *dense, status=2).err


def test_policies_and_prms_have_cards_and_no_pickles(recipe, rlprm, tmp_path):
    rlprm("train", recipe, "--output_dir", "out", "--system_prompt", "Be <b>brief</b> [now](x)")
    summary = json.loads(Path("out/summary.json").read_text())
    folders = [Path("out/final"), Path("out/best"), Path(summary["prms"]["grounded_prm"])]
    cards = [ModelCard.load(folder / "README.md") for folder in folders]
    assert all(card.data.tags == ["rlprm"] and str(tmp_path.parent) not in card.content for card in cards)
    assert f"finance, {summary['accuracy_after']:.1%} of 5" in cards[0].text and "<b>" not in cards[0].text
    assert "Validation accuracy" in cards[1].text and "16 traces" in cards[2].text
    for folder in folders:
        assert [*folder.glob("*.safetensors")] and not {file.suffix for file in folder.rglob("*")} & {".bin", ".pt"}


@pytest.mark.parametrize("split", ["train", "validation", "eval"])
def test_an_answer_that_is_no_option_stops_the_dry_run(recipe, rlprm, split):
    Path("q.jsonl").write_text(json.dumps({"question": "Which?", "options": ["x", "y"], "answer": "2"}))
    flags = [f"--data.{split}", "q.jsonl", "--rewards", "outcome", "--warm_start", "null"]
    assert "'q-1': the answer '2' is not the letter" in rlprm("train", recipe, "--dry-run", *flags, status=2).err
