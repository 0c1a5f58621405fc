import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import causal_model
from transformers import AutoModelForCausalLM

from rlprm.models import cpu
from rlprm.models.cpu import processor_name
from rlprm.models.linears import fast_inference
from rlprm.models.loading import Placement
from rlprm.rollout.backend import frozen_backend, local_backend

CORE = "processor\t: 0\ncpu family\t: {}\nmodel\t\t: {}\nmodel name\t: AMD EPYC\n\n"


def test_two_generations_with_one_name_are_told_apart(tmp_path):
    (old := tmp_path / "old").write_text(2 * CORE.format(25, 17))
    (new := tmp_path / "new").write_text(2 * CORE.format(26, 2))
    assert processor_name(old).count("family 25 model 17") == 1
    assert "family 26 model 2" in processor_name(new)


def test_a_system_that_does_not_describe_its_processor_still_has_a_name(tmp_path):
    name = processor_name(tmp_path / "absent")
    assert name.endswith(")") and "family" not in name


@pytest.mark.parametrize("is_saved", [False, True], ids=["in training", "loaded"])
def test_an_update_that_bf16_weights_cannot_hold_is_sampled_from(tmp_path, monkeypatch, is_saved):
    monkeypatch.setattr(cpu, "has_native_bf16", lambda: True)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        monkeypatch.setattr(cpu, "_packed", lambda weight: weight)
        monkeypatch.setattr(cpu, "_linear", torch.nn.functional.linear)
    base = causal_model().bfloat16()
    base.lm_head.weight.data = torch.tensor([1.0, -1.0]).bfloat16().repeat(260, 16)  # every token is equally likely
    base.model.norm.register_forward_hook(ones := lambda _, __, output: torch.ones_like(output))
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    model = get_peft_model(base, LoraConfig(target_modules=["lm_head"], r=1, lora_alpha=1))
    model.lm_head.lora_A.default.weight.data.fill_(1)
    model.lm_head.lora_B.default.weight.data[7] = 2**-10  # next to 1, bf16 has steps of 2**-8 or more
    if is_saved:
        model.save_pretrained(tmp_path / "adapter")
        model = Placement(device="cpu", precision="bfloat16").load(AutoModelForCausalLM, str(tmp_path / "adapter"))
        model.get_decoder().norm.register_forward_hook(ones)
        logits = frozen_backend(model).peek([(1, 2)])
    else:
        with local_backend(model) as backend:
            logits = backend.peek([(1, 2)])
    assert logits[0].tolist() == [32 * 2**-10 * (token == 7) for token in range(260)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("targets", ["all-linear", ["k_proj", "up_proj"]])
def test_layers_that_share_a_product_give_their_own_outputs(monkeypatch, dtype, targets):
    monkeypatch.setattr(cpu, "has_native_bf16", lambda: True)
    monkeypatch.setattr(cpu, "_packed", lambda weight: weight)
    monkeypatch.setattr(cpu, "_linear", torch.nn.functional.linear)
    model = get_peft_model(causal_model("qwen2").to(dtype), LoraConfig(target_modules=targets, lora_alpha=3))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    attention, inputs = model.get_decoder().layers[0].self_attn, torch.randn(2, 1, 5, 32).to(dtype)
    calls = [(layer, rows) for rows in inputs for layer in (attention.v_proj, attention.q_proj, attention.v_proj)]
    calls += [(attention.k_proj, inputs[0]), (attention.o_proj, inputs[0])]
    with torch.no_grad():
        expected = [layer(rows) for layer, rows in calls]
        with fast_inference(model):
            found = [layer(rows) for layer, rows in calls]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.1)
