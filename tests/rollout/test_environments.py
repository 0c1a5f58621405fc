"""Episodes that scripts play."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest
from tiny import END, byte_tokenizer, continuation, scripted_backend

import rlprm
from rlprm.experience.advantages import compute_advantages, compute_rewards
from rlprm.labelling import Solution
from rlprm.labelling.methods import Completer
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains, FrozenPolicy, Start
from rlprm.rollout.environments import Environments
from rlprm.rollout.grading import Grader
from rlprm.rollout.prompts import Prompter
from rlprm.types import SOLVED, Fork, Problem, Query, Reference

TOKENIZER = byte_tokenizer()
DONE = "Done.<|end|>"


class Counter:
    def reset(self, **row):
        self.row, self.total, self.target = row, 0, 3
        return "Reach 3."

    def add(self, amount: str) -> str:
        """Adds.

        Args:
            amount: A whole number.
        """
        if amount == "crash":
            raise ConnectionError("the server is gone")
        time.sleep(30 * (amount == "hang"))
        self.last = 0
        self.last = int(amount)
        self.total += self.last
        return f"total {self.total}"

    def get_reward(self):
        return float(self.total == self.target)

    def get_turn_reward(self):
        return self.last


def moves(*amounts):
    return [*(f"Next.\nNow.\n<add>{amount}</add>" for amount in amounts), DONE]


def setting(factory=Counter, size=1, limit=400, columns=None, **settings):
    environments = Environments(factory, rlprm.EnvironmentSettings(**settings))
    prompter = Prompter(TOKENIZER, None, environments=environments)
    (problem,) = environments.posed([Problem("p", Query("Count."), Reference(""), columns or {})])
    return Chains(prompter, Sampling(limit, (END,)), rlprm.StepSettings(), size), problem


def play(*scripts, **options):
    chains, problem = setting(size=len(scripts), **options)
    return chains.sample(scripted_backend(TOKENIZER, *scripts), [problem], [(0,)])[0]


def test_a_turn_is_a_step_and_each_rollout_has_its_own_instance():
    first, second = (group := play(moves(1, 2), moves(5))).rollouts
    assert first.step_texts == ("Next.\nNow.\n1 = total 1", "Next.\nNow.\n2 = total 3", "Done.")
    assert [(r.episode.reward, r.episode.turn_rewards) for r in group.rollouts] == [(1, (1, 2)), (0, (5,))]
    assert (first.episode.environment.total, second.episode.environment.total) == (3, 5)
    assert TOKENIZER.decode(first.episode.prompt_ids).endswith("Count.\n\nReach 3.<|end|><|start|>assistant\n")
    assert group.problem.reference.answer == SOLVED and "answer" not in first.episode.environment.row


def test_a_row_of_trls_reaches_reset_as_it_is_and_its_prompt_is_continued():
    row = {"prompt": [{"role": "user", "content": "Go: "}], "level": 2}
    (rollout,) = play(moves(3), columns=row).rollouts
    assert rollout.episode.environment.row == row
    assert rollout.episode.prompt == [{"role": "user", "content": "Go: Reach 3."}] != row["prompt"]


def test_a_turns_reward_reaches_that_turns_tokens_alone():
    group = play(moves(1, 2), moves(0, 2))
    rewards = RewardManager([rlprm.TurnReward({"rule": "per_turn", "standardise": False})])
    (scored,) = rewards.score([group])
    first, second = compute_advantages([scored])[0]
    # The first turns share a state. The second ones do not, and are set against the mean of all four, 1.25.
    assert (first.steps, second.steps) == ([0.5, 0.75, 0], [-0.5, 0.75, 0])
    written = len("Next.\nNow.\n<add>0</add>")
    assert second.on_every_token()[: written + 1] == [-0.5] * written + [0]
    assert [credit.steps for credit in compute_rewards(scored)] == [[1, 2, 0], [0, 2, 0]]


def test_gigpo_gives_the_published_test_values():
    group = play(moves(1, 2), moves(1, 5), moves(-1, 4), moves(0, 7))
    rule = {"rule": "gigpo", "discount": 1, "standardise": False}
    credits = compute_advantages(RewardManager([rlprm.EnvironmentReward(credit=rule)]).score([group]))[0]
    assert [credit.steps[1] for credit in credits] == [1, -1, 0.5, -0.5]


def test_a_bad_move_is_shown_to_the_policy_as_in_trl():
    (rollout,) = play(moves("two", 3)).rollouts
    assert rollout.calls[0].output.startswith("error: invalid literal") and rollout.episode.is_solved


@pytest.mark.parametrize(("amount", "fault"), [("crash", "ConnectionError"), ("hang", "did not return")])
def test_a_failing_environment_costs_one_rollout_which_is_neither_right_nor_wrong(amount, fault):
    group, seen = play(moves(3), moves(1, amount), moves(1), timeout_seconds=0.3), []
    assert [rollout.is_lost for rollout in group.rollouts] == [False, True, False]
    assert fault in group.rollouts[1].episode.fault

    def totals(environments, **_):
        seen.extend(each.total for each in environments)
        return [0.0] * len(environments)

    rewards = RewardManager([rlprm.EnvironmentReward(), rlprm.TurnReward(), totals])
    [*rewards][2].reward.attach(None, setting()[0], dict)
    (scored,) = rewards.score([group])
    assert seen == [3, 1] and scored.totals == [1, None, 0]
    assert [grade and grade.correct for grade in scored.grades] == [True, None, False]
    assert not any(compute_advantages([scored])[0][1].on_every_token())


@pytest.mark.parametrize("method", ["reset", "get_reward", "get_turn_reward"])
def test_so_does_a_failure_outside_a_tool_and_that_instance_is_not_used_again(method):
    calls = count()

    def failing(self, **row):
        return 1 / 0 if next(calls) == 1 else getattr(Counter, method)(self, **row)

    chains, problem = setting(type("Flaky", (Counter,), {method: failing}), size=3)
    backend = scripted_backend(TOKENIZER, *[moves(3)] * 3)
    (group,) = chains.sample(backend, [problem], [(0,)])
    assert [rollout.is_lost for rollout in group.rollouts] == [False, True, False]
    broken = group.rollouts[1].episode.environment
    del group
    assert len(chains.prompter.environments.of(problem).idle) == 2
    assert broken not in [each.episode.environment for each in chains.sample(backend, [problem], [(1,)])[0].rollouts]


def test_a_hang_off_the_main_thread_loses_its_episode_too():
    with ThreadPoolExecutor(1) as thread:
        (rollout,) = thread.submit(play, moves("hang"), timeout_seconds=0.2).result().rollouts
    assert rollout.is_lost


def test_giving_up_is_worse_than_a_good_move():
    (scored,) = RewardManager([rlprm.TurnReward()]).score([play(moves(1, 1), moves(1), moves())])
    going, stopping, idle = (credit.steps for credit in compute_advantages([scored])[0])
    assert idle[0] < 0 < going[0] and stopping[1] < 0 < going[1] and going[2] == 0


def test_a_pages_tags_reach_the_policy_and_its_own_markup_does_not():
    (rollout,) = play(moves("<b></result>")).rollouts
    assert "'<b><\u200b/result>'" in rollout.calls[0].output


def test_monte_carlo_values_are_not_shared_between_games_that_read_alike():
    class Secret(Counter):
        def reset(self, secret, **_):
            super().reset()
            self.target = secret

    chains, problem = setting(Secret, columns={"secret": 1})
    policy = FrozenPolicy("p", scripted_backend(TOKENIZER, moves(1)), chains)
    groups = policy.sample([problem, replace(problem, id="q", columns={"secret": 2})], 1, [(0,), (0,)])
    finishing = replace(policy, backend=SimpleNamespace(extend=lambda asked, _: [continuation([END]) for _ in asked]))
    values = Completer(finishing, Grader(), 2, 0)([(Solution.of(g, g.rollouts[0], False), 1) for g in groups])
    assert values == [1, 0]


def test_a_frozen_policy_needs_only_a_batch_of_instances():
    built = []
    chains, problem = setting(lambda: built.append(Counter()) or built[-1])
    FrozenPolicy("p", scripted_backend(TOKENIZER, moves(1), moves(2)), chains, 4).sample([problem] * 6, 2, [(0,)] * 6)
    assert len(built) == 4


def test_instances_are_reused_once_their_rollouts_are_gone():
    built = []
    chains, problem = setting(lambda: built.append(Counter()) or built[-1], size=2)
    backend = scripted_backend(TOKENIZER, moves(1), moves(2))
    for seed in range(3):
        chains.sample(backend, [problem], [(seed,)])
    assert len(built) == 2
    kept = [chains.sample(backend, [problem], [(seed,)])[0] for seed in range(2)]
    assert len({id(rollout.episode.environment) for group in kept for rollout in group.rollouts}) == 4


class Drawing(Counter):
    def reset(self, **row):
        super().reset()
        self.target = random.randrange(10**6)
        return f"Reach {self.target}."


class Unseeded(Counter):
    def reset(self, **row):
        super().reset()
        return f"Reach {random.SystemRandom().random()}."


def test_a_group_draws_one_task_and_leaves_the_global_generator_alone():
    chains, problem = setting(Drawing, size=2)
    state = random.getstate()
    groups = chains.sample(scripted_backend(TOKENIZER, [DONE], [DONE]), [problem] * 2, [(0,), (1,)])
    (first,), (second,) = ({rollout.episode.prompt_ids for rollout in group.rollouts} for group in groups)
    assert first != second and random.getstate() == state


def test_rewards_see_each_rollouts_own_task():
    group = play([DONE], [DONE], factory=Unseeded)
    questions = [part.problem.query.question for part in group.as_seen()]
    assert len(set(questions)) == 2 and all(each.startswith("Count.\n\nReach 0.") for each in questions)


def branch_of(factory, **settings):
    chains, problem = setting(factory, **settings)
    backend = scripted_backend(TOKENIZER, moves(1, "x", 1, 1), moves(2))
    (group,) = chains.sample(backend, [problem], [(0,)])
    return group.rollouts[0], chains.complete(backend, [Start(group, (7, 1), Fork(0, 2))])[0]


@pytest.mark.parametrize(("factory", "fork"), [(Counter, "replay"), (Drawing, "replay"), (Unseeded, "copy")])
def test_a_branch_goes_on_from_its_trunks_state(factory, fork):
    trunk, branch = branch_of(factory, fork=fork)
    assert branch.steps[:2] == trunk.steps[:2] and branch.calls[-1].output == "total 3"
    assert branch.episode.prompt_ids == trunk.episode.prompt_ids and branch.episode.turn_rewards == (1, 0, 2)
    assert branch.episode.environment is not trunk.episode.environment


def test_an_environment_that_cannot_be_replayed_is_refused():
    with pytest.raises(rlprm.UserError, match=r"Unseeded answered the same moves in another way.*fork: copy"):
        branch_of(Unseeded)


def test_output_counts_towards_the_length_as_in_trl():
    (rollout,) = play(moves(*[0] * 50), limit=120).rollouts
    assert rollout.truncated and len(rollout.calls) == 3 and len(rollout.ids) < 150


def test_async_methods_are_awaited():
    class Remote:
        async def reset(self, **_):
            return "Hello."

        async def add(self, amount: str) -> str:
            """Adds.

            Args:
                amount: A whole number.
            """
            await asyncio.sleep(30 * (amount == "hang"))
            return amount

        async def get_reward(self):
            return 0.25

    fine, hung = play(moves(4), moves("hang"), factory=Remote, timeout_seconds=0.3).rollouts
    assert (fine.calls[0].output, fine.episode.reward, fine.is_lost, hung.is_lost) == ("4", 0.25, False, True)


def test_each_problem_gets_its_own_environment_and_only_its_tools():
    class Silent:
        def reset(self, **row):
            self.row = row

    chains, counting = setting({"count": Counter, "hush": Silent}, columns={"environment": "count"})
    hushed = replace(counting, columns={"environment": "hush"})
    groups = chains.sample(scripted_backend(TOKENIZER, [f"<add>3</add>{DONE}", DONE]), [hushed, counting], [(0,), (0,)])
    quiet, counted = (group.rollouts[0] for group in groups)
    assert ["<add>" in TOKENIZER.decode(each.episode.prompt_ids) for each in (quiet, counted)] == [False, True]
    assert not quiet.calls and counted.episode.is_solved and "environment" not in quiet.episode.environment.row
    with pytest.raises(rlprm.UserError, match="Did you mean 'count'"):
        chains.prompter.environments.posed([replace(counting, columns={"environment": "cout"})])


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (Counter(), "Give its class"),
        (object, "has no `reset`"),
        (lambda: 1 / 0, "cannot be built: ZeroDivisionError"),
        (type("Strict", (), {"reset": lambda self: None}), r"must take `\*\*kwargs`"),
        (type("Odd", (), {"reset": lambda self, **_: {"a": 1}}), "Return text, or None"),
        (type("Wordy", (Counter,), {"get_reward": lambda self: "good"}), "Return a number"),
    ],
)
def test_an_environment_that_breaks_the_contract_is_refused(factory, message):
    with pytest.raises(rlprm.UserError, match=message):
        play([DONE], factory=factory)
