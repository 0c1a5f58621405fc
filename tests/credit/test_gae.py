import pytest
from pytest import approx
from tiny import rollout

from rlprm.credit import credit_rule
from rlprm.credit.base import ScoredRollout
from rlprm.experience.advantages import gae


def test_gae():
    found = gae([0, 0.5, 0, 1], [0.6, 0.7, 0.4, 0.8], [True] * 4, gamma=1, lam=0.95)
    assert found == approx([0.8225, 0.7605, 0.59, 0.2], abs=1e-3)


def test_tool_output_adds_no_discount_and_loses_no_reward():
    assert gae([0, 0, 0, 0, 0, 1], [0, 0, 9, 9, 0, 0], [1, 1, 0, 0, 1, 1], 0.5, 1) == [0.125, 0.25, 0, 0, 0.5, 1]
    assert gae([0, 0, 0, 1], [0, 0, 9, 9], [1, 1, 0, 0], 0.5, 1) == [0.5, 1, 0, 0]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("survivor", [0, -1, 0]),
        ("outcome", [0, 0, 0.3]),
        ("min_form", [0, -0.3523, -0.0238]),
        ({"rule": "clip_delta", "threshold": 0.7}, [0.4, -0.4, 0]),
    ],
)
def test_the_rewards_that_a_critic_is_given(rule, expected):
    member = ScoredRollout(rollout("a", "b", "c"), [0.9, 0.3, 0.4], [0.0] * 3)
    assert credit_rule(rule).shaped_rewards([member]) == [approx(expected, abs=1e-3)]
