from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from tiny import DYNAMIC_POSITIONS, causal_model
from torch.testing import assert_close

from rlprm.models import attention, cpu, flex, linears, logprobs, packing
from rlprm.models.attention import ARCHITECTURES, enable_sharing, obstacle_to_sharing
from rlprm.models.linears import fast_inference
from rlprm.models.logprobs import PackedRows, packed_logprobs
from rlprm.models.packing import Pack

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=8)
windows = st.none() | st.integers(1, 8)

PROMPTS = [[*range(10, 40)]] * 4 + [[10, 11, 50, 51, 52]] * 3
COMPLETIONS = [[1, 2, 3, 4], [1, 2, 5], [1, 2, 3, 4], [], [7], [*range(60, 90)], [60, 61]]


def plain_logprobs(model, temperature):
    logprobs, entropies = torch.zeros(len(PROMPTS), 30), torch.zeros(len(PROMPTS), 30)
    for row, (prompt, completion) in enumerate(zip(PROMPTS, COMPLETIONS, strict=True)):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1] / temperature
        logprobs[row, : len(completion)] = logits.log_softmax(-1)[range(len(completion)), completion]
        entropies[row, : len(completion)] = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    return logprobs, entropies


def with_gradients(model, values):
    weights = torch.randn(2, *values[0].shape, generator=torch.Generator().manual_seed(0))
    return values, torch.autograd.grad(
        (torch.stack(values) * weights).sum(), list(model.parameters()), materialize_grads=True
    )


def packed():
    return PackedRows(PROMPTS, COMPLETIONS, 30, "cpu")


def assert_packs_exactly(model):
    expected = with_gradients(model, plain_logprobs(model, 0.7))
    enable_sharing(model)
    found = with_gradients(model, packed_logprobs(model, packed(), temperature=0.7, entropy=True))
    assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_and_unpacked_passes_agree(architecture):
    model = causal_model(architecture)
    assert obstacle_to_sharing(model) is None
    assert_packs_exactly(model)


@pytest.mark.parametrize("architecture", ["mistral", "gemma2"])
def test_they_agree_when_windows_cut_through_small_blocks(monkeypatch, architecture):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 3)
    assert_packs_exactly(causal_model(architecture))


def test_a_model_set_to_another_attention_shares_too():
    model = causal_model()
    model.set_attn_implementation("eager")
    assert obstacle_to_sharing(model) is None
    assert_packs_exactly(model)


def test_they_agree_with_small_blocks_recomputed_logits_and_checkpointed_layers(monkeypatch):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 2)
    monkeypatch.setattr(logprobs, "KEPT_LOGITS", 1000)
    monkeypatch.setattr(logprobs, "CPU_CHUNK_LOGITS", 1000)
    model = causal_model().train()
    model.activation_checkpointing_enable()
    assert_packs_exactly(model)


@pytest.mark.parametrize("most_kept_keys", [10, 1000])
def test_they_agree_when_attention_is_by_plain_products(monkeypatch, most_kept_keys):
    monkeypatch.setattr(packing, "BLOCK_TOKENS", 7)
    monkeypatch.setattr(attention, "_MOST_KEPT_KEYS", most_kept_keys)
    monkeypatch.setattr(
        attention, "attends_by_products", lambda *_: True
    )  # float32, where no error passes for rounding
    assert_packs_exactly(causal_model())


@pytest.mark.parametrize("lora", [False, True])
def test_cpu_tuning_leaves_outputs_and_gradients_unchanged(monkeypatch, lora):
    monkeypatch.setattr(cpu, "_mkl_is_slow", lambda: True)
    monkeypatch.setattr(cpu, "_SMALLEST_SIDE", 8)
    model = causal_model("qwen2")
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear", lora_alpha=20, init_lora_weights=False))
        model.requires_grad_(True)
    expected = with_gradients(model, plain_logprobs(model, 1.0))
    with linears.fast_training(model, bf16=False):
        assert_close(with_gradients(model, plain_logprobs(model, 1.0)), expected, atol=2e-4, rtol=1e-4)


def test_scores_are_not_rounded_to_bf16_where_keys_have_a_bias():
    models = {"llama": causal_model(), "biased": causal_model(attention_bias=True), "qwen2": causal_model("qwen2")}
    values = torch.zeros(1, dtype=torch.bfloat16)
    assert [n for n, m in models.items() if cpu.attends_by_products(m.model.layers[0].self_attn, values)] == ["llama"]


def test_they_agree_in_bf16_to_its_precision():
    model = causal_model()
    expected, _ = plain_logprobs(model, 1.0)
    enable_sharing(model)
    with torch.autocast("cpu", torch.bfloat16):
        found, _ = packed_logprobs(model, packed())
    assert_close(found, expected, atol=0.15, rtol=0)


@pytest.mark.parametrize("autocast_head", [True, False])
def test_the_head_can_be_kept_out_of_autocast(autocast_head):
    model, seen = causal_model(), []
    project = model.lm_head.forward
    model.lm_head.forward = lambda hidden: seen.append(torch.is_autocast_enabled("cpu")) or project(hidden)
    enable_sharing(model)
    with torch.autocast("cpu", torch.bfloat16):
        packed_logprobs(model, packed(), autocast_head=autocast_head)
    assert seen == [autocast_head]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3"])
@pytest.mark.parametrize("padding", [0, 2])
def test_a_model_set_up_for_sharing_still_runs_plain_batches(architecture, padding):
    model, ids = causal_model(architecture), torch.arange(1, 17).view(2, 8)
    mask = torch.tensor([[0] * padding + [1] * (8 - padding), [1] * 8])
    expected = model(ids, attention_mask=mask).logits
    enable_sharing(model)
    assert_close(model(ids, attention_mask=mask).logits, expected)


def test_with_nothing_to_score_every_weight_still_gets_a_gradient_of_zero():
    model = causal_model()
    enable_sharing(model)
    packed_logprobs(model, PackedRows([[1, 2]], [[]], 3, "cpu"))[0].sum().backward()
    assert all(weight.grad is not None and not weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "later ones"),
        ("llama", DYNAMIC_POSITIONS, "position"),
        ("qwen3_moe", {"num_experts": 2, "num_experts_per_tok": 1}, "architecture"),
    ],
)
def test_models_that_would_not_pack_exactly_are_named(architecture, settings, reason):
    assert reason in obstacle_to_sharing(causal_model(architecture, **settings))


@given(sequences)
def test_each_distinct_prefix_stands_once(batch):
    pack = Pack(batch, "cpu")
    assert len(pack.tokens) == len({tuple(row[:end]) for row in batch for end in range(1, len(row) + 1)})
    for row, path in zip(batch, pack.paths, strict=True):
        assert pack.tokens[path].tolist() == row
        assert pack.positions[path].tolist() == list(range(len(row)))


@given(sequences, windows)
def test_each_token_sees_exactly_its_own_prefix(batch, window):
    pack = Pack(batch, "cpu")
    identity = torch.eye(len(pack.tokens))[None, None]  # with equal scores, the output shows what was seen
    seen = pack.attend(torch.nn.Module(), 0 * identity, identity, identity, sliding_window=window)[0, :, 0] > 0
    for path in pack.paths:
        for depth, place in enumerate(path):
            assert seen[place].nonzero()[:, 0].tolist() == path[: depth + 1].tolist()[-(window or 99) :]


@given(sequences, windows)
def test_flex_attentions_tiles_and_mask_show_each_token_the_same(batch, window):
    pack, tile = Pack(batch, "cpu"), 2
    with patch.object(flex, "TILE", tile):
        mask = flex.tree_mask(pack.subtree_ends(), pack.positions, window)
    places = torch.arange(len(pack.tokens))
    by_rule, seen = mask.mask_mod(0, 0, places[:, None], places), torch.zeros(len(places), len(places), dtype=bool)
    for row in range(mask.kv_num_blocks.size(2)):
        queries = (places // tile == row)[:, None]
        seen |= (
            queries & torch.isin(places // tile, mask.kv_indices[0, 0, row, : mask.kv_num_blocks[0, 0, row]]) & by_rule
        )
        seen |= queries & torch.isin(
            places // tile, mask.full_kv_indices[0, 0, row, : mask.full_kv_num_blocks[0, 0, row]]
        )
    for path in pack.paths:
        for depth, place in enumerate(path):
            assert seen[place].nonzero()[:, 0].tolist() == path[: depth + 1].tolist()[-(window or 99) :]


def test_masks_grow_with_the_group_and_not_with_its_square():
    def mask_cells(size):
        pack = Pack([[0] * 320 + [row + 1] * 64 for row in range(size)], "cpu")
        pack.attend(torch.nn.Module(), *[torch.zeros(1, 1, len(pack.tokens), 2)] * 3)
        (blocks,) = pack._patterns[None].args
        return sum(block.mask.numel() for block in blocks if block.mask is not None)

    assert 0 < mask_cells(64) < 10 * mask_cells(8)


@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_merging_lora_for_sampling_keeps_outputs_and_weights(monkeypatch, use_dora, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(linears, "_SIBLINGS", ())
        monkeypatch.setattr(linears, "_packed_forward", lambda layers, dtype: linears._cast_forward(*layers, dtype))
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
    model, ids = get_peft_model(causal_model("qwen2"), config).eval(), torch.tensor([[1, 2, 3]])
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    expected = model(ids).logits
    with torch.no_grad(), fast_inference(model):
        assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
    assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert not any("forward" in vars(module) for module in model.modules())
