from dataclasses import replace
from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from tiny import rollout

from rlprm.credit import credit_rule
from rlprm.credit.base import ScoredRollout, suffix_sums
from rlprm.credit.steps import ScoredSteps
from rlprm.experience.advantages import compute_advantages, compute_rewards, grpo_advantages
from rlprm.rewards.base import StepReward
from rlprm.rewards.manager import RewardManager
from rlprm.types import Group, Problem, Query, Reference

RULES = ["survivor", "process_grpo", "min_form", "clip_delta", "outcome"]

scores = st.floats(0, 1)
groups = st.lists(st.lists(scores, min_size=1, max_size=6), min_size=2, max_size=6)


def advantages(rule, group):
    return credit_rule(rule).advantages([ScoredSteps(steps, [1] * len(steps)) for steps in group])


def close(expected):
    return [approx(row, abs=1e-3) for row in expected]


def test_process_grpo_pools_the_steps_and_sums_from_the_end():
    found = advantages("process_grpo", [[0.9, 0.7], [0.8, 0.2, 0.4]])
    assert found == close([[1.3720, 0.3430], [-1.3720, -2.0580, -0.6860]])


def test_a_scorers_noise_is_not_blown_up():
    assert max(chain(*advantages("process_grpo", [[0.9], [0.901], [0.9], [0.899]]))) == approx(0.01, abs=1e-4)


def test_min_form_returns_are_close_to_the_worst_step():
    rewards = credit_rule("min_form").shape([0.9, 0.3, 0.4])
    assert rewards == approx([0, -0.3523, -0.0238], abs=1e-3)
    assert suffix_sums(rewards) == approx([-0.3762, -0.3762, -0.0238], abs=1e-3)


def test_min_form_baseline_is_the_other_rollouts_reward_per_token():
    found = credit_rule("min_form").advantages([ScoredSteps([1.0], [2]), ScoredSteps([0.25], [10])])
    assert found == close([[1 + 0.05 * 2], [-0.5 - 0.5 * 10]])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"delta": False}, [0, -0.4, -0.1, 0]), ({"clip": False}, [0.6, -0.3, 0.6, 0]), ({}, [0.4, -0.3, -0.1, 0])],
)
def test_clip_and_delta(settings, expected):
    assert credit_rule({"rule": "clip_delta", **settings}).shape([0.9, 0.3, 0.6, 0.8], 0.7) == approx(expected)


def test_survivors_are_compared_at_each_index():
    found = advantages({"rule": "survivor", "settle": False}, [[1, 1], [1, 0], [0, 1]])
    assert found == close([[0.3333, 0.5], [0.3333, -0.5], [-0.6667, 0]])


def test_settled_survivors_sum_to_soundness_less_its_mean():
    assert advantages("survivor", [[1, 1], [1, 0], [0, 1]]) == close([[0.2667, 0.4], [0.3333, -0.6667], [-0.3333, 0]])


def test_putting_off_an_error_pays_only_until_settled():
    assert sum(advantages({"rule": "survivor", "settle": False}, [[1, 0], [1, 1, 0]])[1]) == 0.5
    assert advantages("survivor", [[1, 0], [1, 1, 0]])[1] == [0, 0.5, -0.5]


def test_a_rollout_that_is_cut_off_is_not_sound():
    group = [ScoredSteps([1, 1], [1, 1]), ScoredSteps([1, 1, 1, 1], [1] * 4, complete=False)]
    assert [sum(steps) for steps in credit_rule("survivor").advantages(group)] == [0.5, -0.5]


SOUND = {"Rise = 640 - 500 = 140": 1, "140 / 500 = 0.28": 1, "Answer: 28%": 1}
SLIP = {"Rise = 640 - 500 = 150": 0}
UNCORRECTED = SLIP | {"150 / 500 = 0.3": 1, "Answer: 30%": 1}


def credited(*solutions, gold="28%"):
    """Through the reward manager, which knows the outcomes."""

    class Given(StepReward):
        def score(self, groups):
            return [list(solution.values()) for solution in solutions]

    rollouts = tuple(replace(rollout(*solution), response="\n".join(solution)) for solution in solutions)
    (scored,) = RewardManager([Given()]).score(
        [Group(Problem("p", Query("Growth?"), Reference(gold)), "", (), rollouts)]
    )
    return [[credit.steps for credit in own] for own in (*compute_advantages([scored]), compute_rewards(scored))]


@pytest.mark.parametrize("gold", ["28%", ""])
@pytest.mark.parametrize("fix", ["Wait, that is 140, not 150.", "Rise = 140", "Rise = 640 - 500 = 140"])
def test_a_correction_wins_back_what_its_error_lost(fix, gold):
    corrected = SLIP | {fix: 1, "140 / 500 = 0.28": 1, "Answer: 28%": 1}
    (sound, own, failed), rewards = credited(SOUND, corrected, UNCORRECTED, gold=gold)
    assert sum(own) == approx(sum(sound)) and sum(own) > 0 > sum(failed)
    assert own[0] < 0 < own[1] and min(own[2:]) >= 0
    assert list(map(sum, rewards)) == [0, 0, -1]


def test_steps_that_built_on_a_corrected_error_are_corrected_with_it():
    corrected = SLIP | {"150 / 500 = 0.3": 0, "I misread it": 0, "So 140 / 500 = 0.28": 1, "Answer: 28%": 1}
    (own, failed), _ = credited(corrected, UNCORRECTED)
    assert (sum(own), sum(failed)) == approx((0.5, -0.5)) and max(own[:3]) <= 0


@pytest.mark.parametrize("gold", ["28%", ""])
@pytest.mark.parametrize(
    "rest",
    [
        {"Now divide.": 1, "Answer: 28%": 1},
        {"Wait, let me check.": 1, "150 / 500 = 0.3": 1, "Answer: 30%": 1},
        {"Wait, it is 140.": 1, "140 / 500 = 0.29": 0, "Answer: 28%": 1},
    ],
)
def test_luck_and_empty_words_correct_nothing(rest, gold):
    (_, own), _ = credited(SOUND, SLIP | rest, gold=gold)
    assert sum(own) == approx(-0.5)


@given(groups, st.data())
def test_survivor_never_pays_for_padding(group, data):
    padded = list(group[0])
    for _ in range(data.draw(st.integers(1, 4))):
        padded.insert(data.draw(st.integers(0, len(padded))), data.draw(scores | st.sampled_from(padded)))
    before, after = (sum(advantages("survivor", [own, *group[1:]])[0]) for own in (group[0], padded))
    assert after <= before + 1e-9


@pytest.mark.parametrize("rule", ["process_grpo", "min_form", "clip_delta"])
def test_the_published_rules_can_pay_for_padding(rule):
    others = [[0.1, 0.1], [0.2, 0.1]]
    assert sum(advantages(rule, [[0.9] * 6, *others])[0]) > sum(advantages(rule, [[0.9] * 2, *others])[0])


@pytest.mark.parametrize("rule", RULES)
@given(st.lists(scores, min_size=1, max_size=5), st.integers(1, 5))
def test_equal_scores_give_no_advantage(rule, steps, size):
    member = ScoredRollout(rollout(*["step"] * len(steps)), steps, [0.0] * len(steps))
    assert not any(chain(*credit_rule(rule)([member] * size)))


@pytest.mark.parametrize("rule", RULES)
@given(groups)
def test_advantages_are_finite_and_indifferent_to_the_order_of_rollouts(rule, group):
    found = advantages(rule, group)
    assert list(map(len, found)) == list(map(len, group))
    assert all(abs(value) < 100 for value in chain(*found))
    assert advantages(rule, group[::-1])[::-1] == close(found)


def test_a_missing_reward_is_left_out_of_the_mean():
    assert grpo_advantages([[[1], [None], [0], [0]]], [1], scale="none") == close([[2 / 3, 0, -1 / 3, -1 / 3]])


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("group", [[[1], [None]], [[0.1]] * 3, [[None]] * 2])
def test_single_equal_and_missing_rewards_give_zeros(group, scale):
    assert grpo_advantages([group], [1], scale) == [[0.0] * len(group)]
