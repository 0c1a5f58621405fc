"""With outcome rewards alone, the trainer learns exactly what TRL's own would from the same rollouts."""

import pytest
import torch
import trl
from datasets import Dataset
from fixed import GROUP, ROWS, FixedTrainer, completion, config, odd_length, share_of_forties, train
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import rlprm
from rlprm.trainers.rl.inputs import LOSS_TYPES


class StockTrainer(trl.GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *_, **__):
        return [completion(ids, row % GROUP) for row, ids in enumerate(prompt_ids)], None, None


class Alternating(rlprm.StepReward):
    def score(self, groups):
        return [[(i + k) % 2 for k in range(len(r.step_texts))] for g in groups for i, r in enumerate(g.rollouts)]


def run(trainer_class, policy_folder, tmp_path, settings, lora=False, extra_rewards=(), **options):
    model = AutoModelForCausalLM.from_pretrained(policy_folder)
    torch.manual_seed(0)
    with torch.no_grad():  # away from the reference model, so that KL has a gradient from the first update
        for weight in model.parameters():
            weight += 0.02 * torch.randn_like(weight)
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False) if lora else None
    rewards = [share_of_forties, odd_length, *extra_rewards]
    args = config(tmp_path, **{"reward_weights": [1.0, 0.3]} | settings)
    return train(trainer_class(model, rewards, args, Dataset.from_list(ROWS), peft_config=adapter, **options))


def assert_same(ours, stock):
    for found, expected in zip(ours[0], stock[0], strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()
    assert ours[1] == pytest.approx(stock[1], abs=1e-5, rel=1e-4)


def assert_parity(policy_folder, tmp_path, settings, lora=False, **options):
    ours = run(FixedTrainer, policy_folder, tmp_path, settings, lora, **options)
    assert_same(ours, run(StockTrainer, policy_folder, tmp_path, settings, lora))


@pytest.mark.parametrize("beta", [0.0, 0.1])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_each_loss_type_with_accumulation_and_kl(policy_folder, tmp_path, loss_type, beta):
    settings = {"loss_type": loss_type, "beta": beta}
    if loss_type == "bnpo":  # refused with accumulation
        settings |= {"per_device_train_batch_size": 2 * GROUP, "gradient_accumulation_steps": 1}
    assert_parity(policy_folder, tmp_path, settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.1},
        {"num_iterations": 2},
        {"num_iterations": 2, "importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"num_iterations": 2, "off_policy_mask_threshold": 0.01},
        {"temperature": 0.7, "mask_truncated_completions": True},
        {"scale_rewards": "batch"},
        {"scale_rewards": "none"},
        {"multi_objective_aggregation": "normalize_then_sum"},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "entropy_coef": 0.1},
        {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "top_entropy_quantile": 0.5},
        {"activation_checkpointing": True, "beta": 0.1},
        {"cast_lm_head_to_fp32": True},
    ],
    ids=str,
)
def test_other_settings_with_lora(policy_folder, tmp_path, settings):
    assert_parity(policy_folder, tmp_path, settings, lora=True)


def test_the_fallback_path(policy_folder, tmp_path):
    assert_parity(policy_folder, tmp_path, {"beta": 0.1}, share_prefixes=False)


def test_a_step_reward_of_weight_zero_leaves_plain_grpo(policy_folder, tmp_path):
    ours = run(
        FixedTrainer, policy_folder, tmp_path, {"reward_weights": [1.0, 0.3, 0.0]}, extra_rewards=[Alternating()]
    )
    assert_same(ours, run(StockTrainer, policy_folder, tmp_path, {}))


def test_shortcuts_leave_the_gradients_of_step_credit_unchanged(policy_folder, tmp_path):
    settings = {"reward_weights": [0.0, 0.0, 1.0]}
    packed, plain = (
        run(FixedTrainer, policy_folder, tmp_path, settings, extra_rewards=[Alternating()], share_prefixes=shared)
        for shared in (True, False)
    )
    assert_same(packed, plain)
