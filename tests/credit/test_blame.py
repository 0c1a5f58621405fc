from dataclasses import replace
from random import Random
from types import SimpleNamespace

import pytest
from fixed import FixedTrainer, config
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from tiny import END, byte_tokenizer, rollout

import rlprm
from rlprm.credit import credit_rule
from rlprm.credit.blame import Blame, Trust, agreement
from rlprm.credit.steps import ScoredSteps
from rlprm.rewards.manager import RewardManager


def member(scores, name, correct=False):
    return ScoredSteps(scores, [1] * len(scores), True, [f"{name} {n}" for n in range(len(scores))], correct)


@pytest.mark.parametrize(("steps", "penalty"), [(2, 0.5), (4, 1.5), (20, 6)])
def test_a_low_score_costs_more_in_longer_solutions(steps, penalty):
    rest = [0.9] * (steps - 2)
    (own,) = Blame().advantages([member([0, 0.25, *rest], "a")])
    assert own == [-penalty, -penalty / 2, *[0] * len(rest)]


def test_in_a_tree_the_penalties_are_centred():
    def credit(fork):
        first, second = rollout("a", "b"), replace(rollout("c", "d"), fork=fork)
        scored = [rlprm.ScoredRollout(own, [score, 1], [0, 0], False) for own, score in [(first, 0), (second, 1)]]
        return Blame().credit([*scored, rlprm.ScoredRollout(first, [None, None], [0, 0], is_scored=False)])

    assert credit(None) == [[-0.5, 0], [0, 0], [0, 0]]
    assert credit(rlprm.Fork(0, 0)) == [[-0.375, 0.125], [0.125, 0.125], [0, 0]]


def test_a_step_that_a_right_rollout_has_is_never_blamed():
    group = [member([0, 0], "a", correct=True), member([0, 0], "a"), member([0, 0], "b")]
    assert Blame().advantages(group) == [[0, 0], [0, 0], [-0.5, -0.5]]
    assert Blame().rewards(group) == [[0, 0], [-1, 0], [-1, 0]]


@given(st.lists(st.lists(st.floats(0, 1), min_size=1, max_size=6), min_size=1, max_size=4), st.floats(0, 1))
def test_padding_never_pays(group, filler):
    others = [member(scores, n) for n, scores in enumerate(group[1:])]
    before, after = (Blame().advantages([member(own, "own"), *others])[0] for own in (group[0], [filler, *group[0]]))
    assert sum(after) <= sum(before) + 1e-9


def test_agreement_compares_right_with_wrong():
    assert agreement([[0.9, 0.5], [0.1], [0.7, None], []], [True, False, False, True]) == 0.5
    assert agreement([[0.1], [0.9]], [True, False]) == -1
    assert agreement([[0.1], [0.9]], [False, False]) is None


def trust_after(agreements):
    (trust := Trust()).update(agreements)
    return trust.share


def test_trust_needs_evidence_and_fades():
    assert trust_after([]) == 1 and trust_after([None] * 9) == 0
    assert trust_after([0.5]) == 0 < trust_after([0.5] * 8) < trust_after([0.5] * 80) < trust_after([1] * 8) == 1
    assert trust_after([1] * 100 + [0] * 100) == 0


def test_a_scorer_at_chance_earns_next_to_no_trust():
    shares = [trust_after([rng.uniform(-1, 1) for _ in range(30)]) for rng in map(Random, range(200))]
    assert sum(shares) / len(shares) < 0.01


def test_the_default_for_a_prm_needs_an_outcome_reward():
    prm = rlprm.ProcessReward(None)
    assert RewardManager([rlprm.OutcomeReward(), prm]).rule_names["process"] == "blame"
    assert RewardManager([prm]).rule_names["process"] == "survivor"


def test_a_checkpoint_with_no_trust_goes_on_under_the_rule_that_it_began_with():
    rewards = RewardManager([rlprm.OutcomeReward(), rlprm.ProcessReward(None), rlprm.ProcessReward(None, "blame")])
    rewards.restore({})
    assert [*rewards.rule_names.values()] == [None, "survivor", "blame"] and [*rewards.state()] == ["process_2"]


def test_bare_settings_imply_their_rule():
    assert [credit_rule(each).rule for each in ({"adaptive": False}, {"threshold": 0.7})] == ["blame", "survivor"]


class HalfRight(FixedTrainer):
    complete = staticmethod(lambda _, n: [*byte_tokenizer().encode(["good\nAnswer: 1", "bad\nAnswer: 2"][n % 2]), END])


def trained(folder, liked, resume=None):
    scorer = SimpleNamespace(score=lambda ts: [rlprm.Verdict((float(t.steps[0] == liked), 1.0)) for t in ts])
    args = config(folder, max_completion_length=20, max_steps=3, save_strategy="steps", save_steps=1)
    rewards = [rlprm.OutcomeReward(), *([rlprm.ProcessReward(scorer)] if liked else [])]
    rows = [{"question": "Count", "answer": "1"}]
    trainer = HalfRight(str(folder.parent / "policy"), rewards, args, rows)
    trainer.train(resume and str(folder / resume))
    trust = [row["rewards/process/trust"] for row in trainer.state.log_history if "rewards/process/trust" in row]
    return trust, trainer.model.lm_head.weight.detach()


def test_a_misleading_prm_changes_nothing_and_a_good_ones_trust_survives_a_restart(policy_folder, tmp_path):
    (tmp_path / "policy").symlink_to(policy_folder)
    (_, plain), (distrust, misled), (trust, helped) = (trained(tmp_path / str(n), n) for n in (None, "bad", "good"))
    assert distrust == [0] * 3 and misled.allclose(plain, atol=1e-6)
    assert trust == approx([0.95, 1, 1], abs=0.01) and not helped.allclose(plain, atol=1e-4)
    assert trained(tmp_path / "good", "good", resume="checkpoint-1")[0] == trust
