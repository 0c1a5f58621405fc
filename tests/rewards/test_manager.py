import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import byte_tokenizer, group, problem, rollout

import rlprm
from rlprm.experience.advantages import compute_advantages, compute_rewards
from rlprm.rewards.functions import FunctionReward
from rlprm.rewards.manager import RewardManager
from rlprm.types import Verdict


class Given(rlprm.StepReward):
    def __init__(self, results):
        self.results = results

    def score(self, groups):
        return self.results


class Returns(rlprm.Reward):
    __init__, score = Given.__init__, Given.score


def advantages(rewards, *rollouts):
    (credits,) = compute_advantages(RewardManager(rewards).score([group(*rollouts)]))
    return [credit.steps for credit in credits]


@pytest.mark.parametrize("weak", [0, 2])
def test_a_short_right_answer_beats_many_plausible_steps(weak):
    rollouts = [rollout("a", "b", "Answer: 3"), rollout(*"abcdefghijkl"), *[rollout("a", "Answer: 4")] * weak]
    steps = Given([[0.9] * 3, [0.9] * 12, *[[0.2, 0.1]] * weak])
    right, rambling, *_ = advantages([rlprm.OutcomeReward(), steps], *rollouts)
    assert min(right) > max(rambling)
    assert sum(right) > 0 > sum(rambling)


def test_an_unscored_rollout_or_step_gets_nothing_and_moves_no_other():
    rollouts = [rollout("a", "b"), rollout("a", "b"), rollout("a", "b")]
    assert advantages([Given([[1, 1], None, [None, 0]])], *rollouts) == [[0.5, 0], [0, 0], [0, -0.5]]


def test_an_empty_answer_gets_the_lowest_step_score():
    assert advantages([Given([[1], []])], rollout("a"), rollout("")) == [[0.5], [-0.5]]


def test_scorers_see_whole_steps_and_no_gold():
    class Spy:
        def score(self, traces):
            self.traces = traces
            return [Verdict((1.0,) * len(trace.steps)) for trace in traces]

    spy = Spy()
    asked = problem(answer="secret", hint="secret")
    RewardManager([rlprm.ProcessReward(spy)]).score([group(rollout("a", "b", "unfini", truncated=True), asked=asked)])
    assert spy.traces[0].steps == ("a", "b")
    assert "secret" not in repr(spy.traces)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (Returns([1.0]), "returned 1 results for 2 rollouts"),
        (Returns(None), "returned None for 2 rollouts"),
        (Returns(np.array(0.5)), r"returned array\(0.5\) for 2 rollouts"),
        (Returns(torch.tensor(0.5)), "for 2 rollouts"),
        (Returns({0: 1.0, 1: 0.0}), "for 2 rollouts"),
        (Returns(torch.ones(2, 3)), "finite number"),
        (Given([np.array(0.5)] * 2), "each of its `step_texts`"),
        (Returns([1.0, "yes"]), "finite number"),
        (Returns([1.0, float("inf")]), "finite number"),
        (Given([[1.0], [1.0, 1.0]]), "rollout of 1 steps"),
        (Given([[1.0], [7.0]]), "from 0 to 1"),
        (Given([0.5, 0.5]), "each of its `step_texts`"),
    ],
)
def test_a_malformed_result_names_the_reward(reward, message):
    with pytest.raises(rlprm.UserError, match=f"'{reward.name}'.*{message}"):
        RewardManager([reward]).score([group(rollout("a"), rollout("b"))])


def test_an_async_function_works_inside_a_running_loop_and_sees_every_column():
    async def sector(sector, **_):
        await asyncio.sleep(0)
        return [float(name == "bank") for name in sector]

    manager = RewardManager([sector, sector])
    for each in manager:
        each.reward.check([problem(sector="bank"), problem()])
        each.reward.attach(None, SimpleNamespace(prompter=SimpleNamespace(tokenizer=byte_tokenizer())), dict)

    async def in_a_notebook():
        return manager.score([group(rollout("a")), group(rollout("a"), asked=problem(sector="bank"))])

    results = [scored.results for scored in asyncio.run(in_a_notebook())]
    assert results == [{"sector": [0], "sector_2": [0]}, {"sector": [1], "sector_2": [1]}]


def test_a_function_that_wants_a_missing_column_is_refused():
    with pytest.raises(rlprm.UserError, match="missing a required argument: 'solution'"):
        FunctionReward(lambda completions, solution, **_: []).check([problem()])


def test_for_a_critic_giving_up_costs_as_much_as_a_wrong_step():
    rollouts = [
        rollout("a", "Answer: 3"),
        rollout("a", "Answer: 4"),
        rollout("a", "b"),
        rollout("a", "b", "c", truncated=True),
        rollout("junk", truncated=True),
    ]
    manager = RewardManager([Given([[1, 1], [0, 0], [1, 1], [1, 1], []])])
    shaped = compute_rewards(*manager.score([group(*rollouts)]))
    assert [credit.steps for credit in shaped] == [[0, 0], [-1, 0], [0, -1], [0, -1, 0], [-1]]
    assert [credit.end for credit in shaped] == [None, 2, None, None, 2]
