from itertools import chain

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from rlprm.credit import credit_rule
from rlprm.credit.base import ScoredRollout
from rlprm.types import Fork, Rollout, Step

RULES = ["tree_grpo", "treerl", "spo"]


def leaf(steps, trunk=None, shared=0):
    return Rollout((Step((1,), "step"),) * steps, "", fork=None if trunk is None else Fork(trunk, shared))


def advantages(rule, leaves, rewards):
    def member(own, reward):
        return ScoredRollout(own, [None] * (len(own.steps) - 1) + [reward], [0.0] * len(own.steps))

    return credit_rule(rule)(list(map(member, leaves, rewards)))


def close(rows):
    return [approx(row, abs=1e-3) for row in rows]


def test_tree_grpo_adds_within_and_across():
    leaves = [leaf(2), leaf(2, 0, 1), leaf(2, 0, 0), leaf(2), leaf(2, 3, 1), leaf(2, 4, 1)]
    expected = [1.8002, -1.8683, -1.8683, 0.6455, 0.6455, 0.6455]
    assert advantages("tree_grpo", leaves, [1, 0, 0, 1, 1, 1]) == close([[value] * 2 for value in expected])


# The root has children X and Y. X has three leaves, and Y is one.
X_AND_Y, REWARDS = [leaf(2), leaf(2, 0, 1), leaf(2, 0, 1), leaf(1)], [1, 1, 0, 0]


def test_treerl():
    expected = [[0.1925, 0.8333], [0.1925, 0.8333], [0.1925, -1.1667], [-1]]
    assert advantages("treerl", X_AND_Y, REWARDS) == close(expected)


@pytest.mark.parametrize(
    ("standardise", "x", "leaves"), [(False, 0.3333, [0.3333, 0.3333, -0.6667]), (True, 1, [0.7071, 0.7071, -1.4142])]
)
def test_spo_counts_a_shared_step_once(standardise, x, leaves):
    *under_x, (y,) = advantages({"rule": "spo", "standardise": standardise}, X_AND_Y, REWARDS)
    assert (sum(path[0] for path in under_x), y) == approx((x, -x), abs=1e-3)
    assert [path[1] for path in under_x] == approx(leaves, abs=1e-3)


def test_siblings_differ_only_where_their_outcomes_do_and_the_better_tree_still_wins():
    leaves = [leaf(3), leaf(2), leaf(4, 0, 1), leaf(2, 1, 1)]
    good, second, bad, sibling = advantages("spo", leaves, [1, 1, 0, 1])
    assert good[1:] == [0.5] * 2 and bad[1:] == [-0.5] * 3 and second[1] == sibling[1] == 0
    assert good[0] == bad[0] < 0 < second[0] == sibling[0]


@pytest.mark.parametrize("rule", RULES)
def test_an_unscored_leaf_is_left_out_and_a_lone_one_gets_nothing(rule):
    assert advantages(rule, X_AND_Y, [1, None, None, None]) == [[0, 0], [0, 0], [0, 0], [0]]
    first, unscored, *rest = advantages(rule, X_AND_Y, [1, None, 0, 0])
    assert unscored == [0, 0] and [first, *rest] == advantages(rule, [leaf(2), leaf(2, 0, 1), leaf(1)], [1, 0, 0])


@st.composite
def forests(draw):
    leaves = [leaf(draw(st.integers(1, 4))) for _ in range(draw(st.integers(1, 3)))]
    for _ in range(draw(st.integers(1, 8))):
        trunk = draw(st.integers(0, len(leaves) - 1))
        shared = draw(st.integers(0, len(leaves[trunk].steps) - 1))
        leaves.append(leaf(shared + draw(st.integers(1, 3)), trunk, shared))
    return leaves, [draw(st.sampled_from([0.0, 0.1, 1.0])) for _ in leaves]


@pytest.mark.parametrize("rule", RULES)
@given(forest=forests())
def test_credit_ignores_a_shift_in_rewards_and_a_shared_step_has_one_value(rule, forest):
    leaves, rewards = forest
    found = advantages(rule, leaves, rewards)
    assert advantages(rule, leaves, [reward + 3 for reward in rewards]) == close(found)
    assert any(chain(*found)) == (len(set(rewards)) > 1)
    for own, path in zip(leaves, found, strict=True):
        if own.fork and rule != "tree_grpo":
            assert path[: own.fork.steps] == found[own.fork.trunk][: own.fork.steps]
