"""The code that only a GPU runs."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import causal_model

from rlprm.models import flex, packing
from rlprm.models.attention import ARCHITECTURES, enable_sharing
from rlprm.models.logprobs import PackedRows, packed_logprobs
from rlprm.rollout.backend import Request, Sampling, local_backend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True)
def fast_gpu(monkeypatch):
    monkeypatch.setenv("RLPRM_FAST_GPU", "1")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_cuda_graphs_sample_what_generate_does(monkeypatch, architecture):
    monkeypatch.setattr("rlprm.rollout.backend.GRAPH_STEPS", 7)
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(causal_model(architecture, vocab_size=12), adapter).cuda()
    requests = [Request(prompt, (seed,)) for prompt in [(1, 2, 3, 4, 5, 6, 7), (1, 2, 9), (8,)] for seed in range(6)]

    def sample():
        with local_backend(model) as backend:
            return [each.ids for each in backend.extend(requests, Sampling(24, (11,)))]

    plain = sample()
    enable_sharing(model)
    assert sample() == plain


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_flex_attention_is_as_near_float32_as_sdpa_is(monkeypatch, architecture):
    sizes = {"head_dim": 32, "initializer_range": 0.1, "sliding_window": 200}
    model, kernel, calls = causal_model(architecture, **sizes).cuda().train(), flex.tree_attention, []
    enable_sharing(model)
    model.activation_checkpointing_enable()
    monkeypatch.setattr(flex, "tree_attention", lambda *args, **options: calls.append(1) or kernel(*args, **options))

    def gradient(length, bf16, flex_tokens):
        monkeypatch.setattr(packing, "FLEX_TOKENS", flex_tokens)
        rows = torch.randint(256, (6, length), generator=torch.Generator().manual_seed(0)).tolist()
        packed = PackedRows([rows[0]] * 3 + [rows[1]], rows[2:], length, model.device)
        with torch.autocast("cuda", torch.bfloat16, enabled=bf16):
            logprobs, _ = packed_logprobs(model, packed)
        return torch.autograd.grad(logprobs.sum(), model.model.layers[0].self_attn.k_proj.weight)[0]

    for length in (300, 128, 411):
        exact = gradient(length, False, 10**9)
        assert (gradient(length, True, 0) - exact).norm() < 2 * (gradient(length, True, 10**9) - exact).norm()
    assert calls
