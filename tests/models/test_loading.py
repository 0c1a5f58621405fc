import pytest
import torch
from tiny import problem
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config, Gemma3ForConditionalGeneration

import rlprm
from rlprm.models.loading import LoraSettings, load_policy


@pytest.mark.parametrize("lora", [LoraSettings(), None])
def test_every_trained_weight_of_a_model_with_a_vision_tower_gets_a_gradient(tmp_path, lora):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 32, "num_key_value_heads": 1, "head_dim": 8}
    config = Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4}, mm_tokens_per_image=4
    )
    Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    policy = load_policy(str(tmp_path), lora, {})
    policy(input_ids=torch.tensor([[3, 4, 5]])).logits.sum().backward()
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    assert len(trained) > 10 and all(weight.grad is not None for weight in trained)


def test_a_reward_model_keeps_its_own_precision_in_a_bf16_run(policy_folder, tmp_path):
    def reward(completions, **_):
        types.add((torch.ones(1, 1) @ torch.ones(1, 1)).dtype)
        return [float(len(each)) for each in completions]

    types, sizes = set(), {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    args = rlprm.GRPOConfig(str(tmp_path), use_cpu=True, bf16=True, max_steps=1, report_to="none", **sizes)
    rlprm.GRPOTrainer(policy_folder, reward, args, [problem()]).train()
    assert types == {torch.float32}


def test_a_revision_reaches_all_that_is_loaded_of_the_policy(recipe, rlprm, policy_folder, monkeypatch, caplog):
    asked = []
    for loader in (AutoTokenizer, AutoModelForCausalLM):

        def record(name, *more, load=loader.from_pretrained, **options):
            asked.extend([options.get("revision")] * (name == policy_folder))
            return load(name, *more, **options)

        monkeypatch.setattr(loader, "from_pretrained", record)
    pinned = ["--trainer.model_init_kwargs", "{revision: v1}", "--rewards", "outcome", "--data.eval", "null"]
    rlprm("prm", "label", recipe, "--out", "labels.jsonl", "--method", "outcome", *pinned)
    said = rlprm("train", recipe, *pinned).err
    assert set(asked) == {"v1"} and "will be ignored" not in said + caplog.text
