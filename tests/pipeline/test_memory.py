import json
import re
from itertools import pairwise
from pathlib import Path

import pytest

from rlprm import UserError
from rlprm.models.loading import ModelShape, Placement, by_size

FINQA = Path(__file__).parents[1] / "fixtures" / "finqa.json"


@pytest.mark.parametrize(
    ("name", "billions"),
    [("Qwen/Qwen2.5-7B-Instruct", 7.616), ("Qwen/Qwen3-8B", 8.191), ("meta-llama/Llama-3.1-8B-Instruct", 8.030)],
)
def test_known_shapes_have_their_published_sizes(name, billions):
    assert ModelShape.of(name).weights / 1e9 == pytest.approx(billions, abs=1e-3)


@pytest.fixture
def plan(rlprm, tmp_path):
    (tmp_path / "kb.jsonl").write_text(json.dumps({"text": "A fact."}))

    def gigabytes(recipe, config, *flags):
        data = ["--data.train", FINQA, "--data.eval", FINQA, "--data.validation", FINQA]
        knowledge = ["--rewards.1.prm.knowledge", tmp_path / "kb.jsonl"]
        launcher = ["--config_file", f"launch/{config}.yaml", "--num_processes", 8]
        printed = rlprm("train", recipe, "--dry-run", *launcher, *data, *knowledge, *flags).out
        assert "32 problems x 6 rollouts on 8 rank(s), in bf16" in printed
        parts = {name: float(size) for size, name in re.findall(r"^# +([\d.]+) GB  (.*)$", printed, re.MULTILINE)}
        return parts | {"total": float(re.search(r"about ([\d.]+) GB", printed)[1])}

    return gigabytes


@pytest.mark.parametrize(
    ("recipe", "policy", "reward", "prm"),
    [("finqa_7b", 7.616, "grounded_prm", 8.191), ("medqa_8b", 8.030, "med_prm", 8.030)],
)
def test_the_real_recipes_count_every_model_and_fit_80_gb(plan, recipe, policy, reward, prm):
    parts = plan(recipe, "zero3")
    expected = {"the policy": policy * 2 / 8, "the reference model": policy * 2 / 8, f"the reward '{reward}'": prm * 2}
    assert {name: parts[name] for name in expected} == pytest.approx(expected, abs=0.06)
    assert parts["sampling"] > 2 * policy and parts["total"] < 80


def test_each_way_of_saving_memory_saves_some(plan):
    totals = [plan("finqa_7b", config)["total"] for config in ("ddp", "zero2", "zero3", "zero3_offload")]
    assert all(more > less + 1 for more, less in pairwise(totals)) and totals[0] > 150
    assert plan("finqa_7b", "zero3", "--rewards.1.prm.placement.precision", "4bit")["total"] < totals[2] - 10
    apart = plan("finqa_7b", "zero3", "--rewards.1.prm.placement.device", "[cuda:8,cuda:9]")
    assert apart["total"] < totals[2] - 16 and apart["'grounded_prm': up to 4 copies on cuda:8 or cuda:9"] > 64
    critic = ["--trainer.preset", "ppo", "--trainer.critic_model", "Qwen/Qwen2.5-7B-Instruct"]
    assert plan("finqa_7b", "zero3", *critic)["total"] > totals[2] + 25


def test_ranks_take_a_scorers_devices_in_turn(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 8)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert str(Placement(device=["cuda:6", "cuda:7"]).own_device()) == "cuda:7"
    with pytest.raises(UserError, match="there is no cuda:8"):
        Placement(device="cuda:8").own_device()


def test_batches_keep_to_their_token_limit():
    assert list(by_size([3, 12, 5, 3, 4, 1], size=int, budget=10)) == [[12], [5, 4], [3, 1]]


def test_qlora_holds_the_linear_layers_in_fewer_bytes(rlprm):
    def policy(*flags, status=0):
        data = ["--data.train", FINQA, "--data.eval", FINQA, "--data.validation", FINQA, "--rewards", "[outcome]"]
        printed = rlprm("train", "finqa_7b", "--dry-run", "--num_processes", 1, *data, *flags, status=status)
        return printed.err if status else float(re.search(r"([\d.]+) GB  the policy", printed.out)[1])

    # 6.53 billion weights at 0.6 bytes, and embeddings and a head of 1.09 billion at 2.
    assert (policy("--lora.r", 16), policy("--lora.r", 16, "--quantize", "4bit")) == (15.2, 6.1)
    assert "cannot be trained" in policy("--quantize", "4bit", status=2)
