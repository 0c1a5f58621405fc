import families
import pytest
import torch
from families import FAMILIES, tokenizer_of, train
from launching import accelerate_launch, under
from tiny import problem, scripted_backend

import rlprm
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.trainers.supervised.warm_start import demonstration
from rlprm.types import Problem, Query, Reference

CALL = '"name": "calculator", "parameters": {"expression": "1 + 2"}}'


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_with_steps_trees_and_tools(tmp_path, family):
    trainer, records, moved = train(family, tmp_path)
    assert trainer.shares_prefixes == (family != "moe")
    assert any(record["fork"] for record in records) and all(len(record["steps"]) > 1 for record in records)
    assert [call["output"] for step in records[0]["steps"] for call in step["calls"]] == ["3"]
    assert moved.isfinite().all() and moved.norm() > 1e-3


@pytest.mark.slow
def test_each_family_learns_the_same_on_two_ranks(tmp_path):
    accelerate_launch(*under("ddp"), families.__file__, tmp_path, *FAMILIES)
    for family in FAMILIES:
        *_, moved = train(family, tmp_path / "alone")
        assert (torch.load(tmp_path / f"{family}.pt") - moved).norm() < 1e-3 * moved.norm(), family


@pytest.mark.parametrize(
    ("turn", "outputs"),
    [
        (f"{{{CALL}<|eot_id|>", ["3"]),
        (f"<|python_tag|>{{{CALL}<|eom_id|>", ["3"]),
        (f'Add them.\n{{"type": "function", {CALL}<|eot_id|>', ["3"]),
        (f"<|python_tag|>{{{CALL}; {{{CALL}<|eom_id|>", ["3", "3"]),
        (f"{{{CALL[:-1]}<|eot_id|>", [None]),
        ('Answer: {"name": "Acme", "revenue": 5}<|eot_id|>', []),
    ],
)
def test_llamas_calls_are_run_in_each_form_that_it_writes(turn, outputs):
    tokenizer = tokenizer_of("llama3")
    ends = tuple(tokenizer.encode("<|eot_id|><|eom_id|>"))
    chains = Chains(Prompter(tokenizer, tools=[rlprm.calculator]), Sampling(400, ends), rlprm.StepSettings(), 1)
    (group,) = chains.sample(scripted_backend(tokenizer, [turn, "Answer: 3<|eot_id|>"]), [problem()], [(0,)])
    (rollout,) = group.rollouts
    assert [None if call.failure else call.output for call in rollout.calls] == outputs
    assert tokenizer.decode(rollout.ids).count("ipython") == len(outputs)


def test_llamas_warm_start_keeps_the_text_before_a_call():
    prompter = Prompter(tokenizer_of("llama3"), tools=[rlprm.calculator])
    worked = Problem("p", Query("Sum?"), Reference("3", ("Cash is 1.", "Total = 1 + 2 = 3")))
    draft = demonstration(prompter, worked, rlprm.StepSettings())
    assert prompter.tokenizer.decode(draft.ids).startswith(f"Cash is 1.\nTotal = {{{CALL}<|eot_id|>")
