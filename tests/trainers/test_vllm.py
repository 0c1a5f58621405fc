"""Our side of vLLM, on a stand-in."""

import itertools
import math
import threading
from types import SimpleNamespace

import pytest
import torch
from fixed import Gradients, config
from peft import LoraConfig
from tiny import byte_tokenizer, causal_model, problem
from vllm_stand_in import Engine, as_vllm

import rlprm
from rlprm.labelling.labeller import LabelSettings
from rlprm.models.loading import LoraSettings, load_policy
from rlprm.pipeline.labelling import Labelling
from rlprm.pipeline.loading import load_recipe
from rlprm.rollout.backend import Request, Sampling
from rlprm.rollout.remote import vllm_backend

ROWS = [{"question": f"Add {n}", "answer": "3"} for n in range(2)]


def calculating():
    """A step, a call, and an answer that is right one time in three. It would write on past a call."""
    answers = itertools.cycle("345")

    def script(prompt):
        written = prompt.rpartition("assistant\n")[2]
        if "</result>" in written:
            return "\n" * (written[-1] != "\n") + f"Answer: {next(answers)}<|end|>"
        return "First.\n" * (not written) + "<calculator>1+2</calculator>and more"

    return script


def run(
    tmp_path, mode, offset=0.0, kind=rlprm.GRPOTrainer, rewards=(), options=None, context=2048, script=None, **settings
):
    engine, records = Engine(script or calculating(), offset, context), []
    with as_vllm(engine, mode) as vllm:
        args = config(
            tmp_path, kind.config_class, **{"max_completion_length": 50, "temperature": 0.7} | vllm | settings
        )
        options = {"processing_class": byte_tokenizer(), "tools": [rlprm.calculator], **(options or {})}
        trainer = kind(causal_model(), [rlprm.OutcomeReward(), *rewards], args, ROWS, **options)
        trainer.rollout_log.add = lambda sampled, own, _, add=trainer.rollout_log.add: (
            records.extend(own) or add(sampled, own, 0)
        )
        trainer.add_callback(gradients := Gradients())
        trainer.train()
        return SimpleNamespace(
            engine=engine,
            trainer=trainer,
            gradients=gradients.updates,
            records=records,
            answers=trainer.answer(trainer.problems),
        )


@pytest.mark.parametrize("mode", ["server", "colocate"])
@pytest.mark.parametrize(
    "setup",
    [
        {"options": {"tree": rlprm.TreeSettings(chains=2), "peft_config": LoraConfig(target_modules="all-linear")}},
        {"kind": rlprm.PPOTrainer, "rewards": [rlprm.SprmReward()]},
    ],
    ids=["lora trees", "heads"],
)
def test_rollouts_go_by_token_id_from_weights_that_keep_up(tmp_path, mode, setup):
    found = run(tmp_path, mode, **setup)
    assert {"".join(step["text"] for step in record["steps"])[:-1] for record in found.records} == {
        "First.\n<calculator>1+2</calculator><result>3</result>\nAnswer: "
    }
    assert any(record["fork"] for record in found.records) == ("options" in setup)
    gaps = [row["sampling/sampling_logp_difference/max"] for row in found.trainer.state.log_history if "loss" in row]
    assert found.gradients[0].norm() > 1e-3 and len(gaps) == 2 and max(gaps) < 1e-3
    assert found.engine.syncs == 3 and found.engine.calls[-1][1]["temperature"] == 0 and len(found.answers) == 2


def test_a_sampler_that_differs_is_corrected_for(tmp_path):
    same, off = (
        run(tmp_path, "server", offset, max_steps=1, vllm_importance_sampling_mode="token_truncate").gradients[0]
        for offset in (0.0, 0.5)
    )
    assert same.norm() > 1e-3
    torch.testing.assert_close(off, same * math.exp(-0.5), atol=1e-5, rtol=1e-3)


def test_each_request_is_cut_to_its_own_limit(tmp_path):
    tree = {"tree": rlprm.TreeSettings(chains=2)}
    found = run(tmp_path, "server", options=tree, max_completion_length=30, max_steps=1)
    assert {(record["tokens"], record["truncated"]) for record in found.records} == {(30, True)}


def sample(tmp_path, requests, context):
    engine = Engine(lambda _: "x" * 99, context=context)
    with as_vllm(engine, "server") as vllm:
        trainer = rlprm.GRPOTrainer(
            causal_model(), rlprm.OutcomeReward(), config(tmp_path, **vllm), ROWS, processing_class=byte_tokenizer()
        )
        with vllm_backend(trainer.vllm_generation) as backend:
            return [len(each.ids) for each in backend.extend(requests, Sampling(20, ()))], len(engine.calls)


def test_a_long_prefix_is_not_sent_with_another_requests_limit(tmp_path):
    requests = [Request((1,) * (10 + spent), spent=spent) for spent in (15, 0, 8, 0)]
    assert sample(tmp_path, requests, context=30) == ([5, 20, 12, 20], 3)
    assert sample(tmp_path, requests, context=45) == ([5, 20, 12, 20], 1)
    with pytest.raises(rlprm.UserError, match="may take 30 tokens, and vLLM holds 29"):
        sample(tmp_path, requests, context=29)


def test_more_prompts_than_a_request_may_hold_are_sent_in_several(tmp_path):
    assert sample(tmp_path, [Request((1,), spent=19)] * 1025, context=30) == ([1] * 1025, 2)


def test_a_recipe_gives_colocated_vllm_a_context_that_suits_its_problems(recipe, rlprm, monkeypatch):
    engine, given = Engine(lambda _: "Answer: 3<|end|>"), {}
    with as_vllm(engine, "colocate"):
        monkeypatch.setattr("trl.generation.vllm_generation.LLM", lambda **options: given.update(options) or engine)
        flags = "--trainer.use_vllm true --trainer.vllm_mode colocate --warm_start null --rewards [outcome]"
        rlprm("train", recipe, *flags.split())
        monkeypatch.undo()
    longest = max(len(prompt) for prompts, _ in engine.calls for prompt in prompts)
    assert longest + 16 <= given["max_model_len"] < 2048


def test_the_next_batch_is_sampled_during_the_update_from_weights_one_update_old(tmp_path, monkeypatch):
    updating, complete, seen = threading.Semaphore(0), Engine.complete, []

    def while_updating(engine, prompts, parameters):
        if parameters["temperature"]:
            assert not seen or updating.acquire(timeout=60)
            seen.append(engine.syncs - 1)  # the updates that the server's weights have had
        return complete(engine, prompts, parameters)

    monkeypatch.setattr(Engine, "complete", while_updating)
    monkeypatch.setattr(Gradients, "on_pre_optimizer_step", lambda *_, **__: updating.release())
    settings = {"max_steps": 4, "vllm_importance_sampling_mode": "token_truncate"}
    options, answers = {"tools": [], "sample_ahead": True}, itertools.cycle("345")
    found = run(tmp_path, "server", options=options, script=lambda _: f"Answer: {next(answers)}<|end|>", **settings)
    assert seen == [0, 0, 1, 2] and len(found.records) == 4 * 8
    first, *later = (row["sampling/sampling_logp_difference/max"] for row in found.trainer.state.log_history[:4])
    assert first < 1e-4 < min(later)


def test_sampling_ahead_takes_the_same_problems_with_trees_and_tools(tmp_path):
    def questions(ahead):
        options = {"tree": rlprm.TreeSettings(chains=2), "sample_ahead": ahead}
        found = run(tmp_path, "server", options=options, max_steps=3, gradient_accumulation_steps=1)
        assert all("<result>3</result>" in record["steps"][1]["text"] for record in found.records)
        return [record["question"] for record in found.records]

    assert questions(True) == questions(False)


@pytest.mark.parametrize(
    ("mode", "settings", "reason"), [("colocate", {}, "server mode"), ("server", {"num_iterations": 2}, "one update")]
)
def test_sampling_ahead_is_refused_where_it_would_be_staler_or_idle(tmp_path, mode, settings, reason):
    with pytest.raises(rlprm.UserError, match=reason):
        run(tmp_path, mode, options={"sample_ahead": True}, **settings)


def test_labels_are_sampled_by_an_engine_that_has_the_warm_starts_weights(tmp_path, policy_folder):
    warm = load_policy(policy_folder, LoraSettings(), {})
    torch.nn.init.ones_(warm.get_decoder().layers[0].mlp.up_proj.lora_B.default.weight)
    warm.save_pretrained(tmp_path / "warm")
    fields = {"model": policy_folder, "data": {"train": "-"}, "tools": "calculator", "system_prompt": None}
    recipe = load_recipe(fields | {"trainer": {"use_vllm": True, "vllm_mode": "server", "bf16": False}}, {}).recipe
    labelling = Labelling(recipe, str(tmp_path / "warm"), [problem()], LabelSettings(method="outcome", samples=3), [])
    with as_vllm(engine := Engine(calculating()), "colocate"):
        labelling.write(tmp_path / "labels.jsonl")
    assert [each.outcome for each in rlprm.read_labels(tmp_path / "labels.jsonl")] == [True, False, False]
    merged = warm.merge_and_unload()
    torch.testing.assert_close(engine.model.state_dict(), merged.state_dict())
