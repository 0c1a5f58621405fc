from collections import Counter

import pytest
from tiny import DYNAMIC_POSITIONS, byte_tokenizer, causal_model, problem

from rlprm.models.attention import enable_sharing
from rlprm.rollout.backend import Sampling, local_backend
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.tasks.finance import FinanceSettings, generate_problems
from rlprm.trainers.supervised.warm_start import (
    WarmStartSettings,
    _packed_loss,
    _plain_loss,
    choose_demonstrations,
    fine_tune,
    make_examples,
)
from rlprm.types import Problem, Query, Reference


@pytest.mark.parametrize("settings", [{}, DYNAMIC_POSITIONS], ids=["packed", "fallback"])
def test_the_policy_learns_to_write_the_solution_and_stop(settings):
    model, prompter, steps = causal_model("mistral", **settings), Prompter(byte_tokenizer(), None), StepSettings()
    worked = Problem("p", Query("1 + 2?"), Reference("3", ("1 + 2 = 3",)))
    fine_tune(
        model,
        make_examples(prompter, steps, [worked]),
        WarmStartSettings(epochs=60, learning_rate=0.02),
        seed=0,
        bf16=False,
    )
    with local_backend(model) as backend:
        (group,) = Chains(prompter, Sampling(30, (prompter.end_token,), 0), steps, 1).sample(backend, [worked], [(0,)])
    assert group.rollouts[0].step_texts == ("1 + 2 = 3", "Answer: 3")


def test_the_packed_loss_is_transformers_own():
    model, batch = (
        causal_model(),
        [((1, 2, 3), (4, 5), (True, True)), ((1, 2), (6, 7, 8, 9), (True, False, False, True))],
    )
    expected = _plain_loss(model, batch).item()
    enable_sharing(model)
    assert _packed_loss(model, batch).item() == pytest.approx(expected, rel=1e-5)


def test_demonstrations_have_steps_and_cover_each_kind_evenly():
    settings = FinanceSettings(formulas=["quick_ratio", "cash_ratio", "net_debt", "operating_income"])
    chosen = choose_demonstrations([problem(), *generate_problems(settings, "train", 400)], count=8, seed=3)
    assert set(Counter(item.columns["formula"] for item in chosen).values()) == {2}
