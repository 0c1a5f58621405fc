import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import byte_tokenizer, scripted_backend

import rlprm
from rlprm.credit import credit_rule
from rlprm.experience.advantages import Credit, compute_advantages
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.types import Call, GoldCall, Problem, Query, Reference, Rollout, Step

GROWTH = Problem("growth", Query("What was the growth?"), Reference("0.28", ("640 - 500 = 140", "140 / 500 = 0.28")))
HOPS = Problem(
    "hops",
    Query("Where was the maker of Zorb born?", "Zorb: made by Quill.\nQuill: born in Tarn.\nMoss: a plant."),
    Reference(
        "Tarn", calls=(GoldCall("search", "Zorb maker", "Quill", 0), GoldCall("search", "Quill born", "Tarn", 1))
    ),
)
TOKENIZER = byte_tokenizer()
PROMPTER = Prompter(TOKENIZER, None, None, [rlprm.calculator, rlprm.Search(results=1)], rlprm.ToolSettings(max_turns=9))


def played(problem, *rollouts):
    """Each rollout is the arguments of its calls, then its answer."""
    tool = "search" if problem is HOPS else "calculator"
    scripts = [
        [*(f"\nSo <{tool}>{c}</{tool}>" for c in calls), f"\nAnswer: {answer}<|end|>"] for *calls, answer in rollouts
    ]
    chains = Chains(PROMPTER, Sampling(999, (PROMPTER.end_token,)), rlprm.StepSettings(), len(scripts))
    return chains.sample(scripted_backend(TOKENIZER, *scripts), [problem], [(0,)])


@pytest.mark.parametrize(
    ("problem", "rollout", "by_reference", "by_use"),
    [
        (GROWTH, ["640 - 500", "140 / 500", "28%"], [1, 1], [1, 1]),
        (GROWTH, ["(640 - 500) / 500", "0.28"], [2], [1]),
        (GROWTH, ["640 + 0", "640 - 500", "7"], [0, 1], [0, 0]),
        (GROWTH, ["640 + 0", "640 - 500", "140 / 500", "7"], [0, 1, 1], [0, 0, 0]),
        (GROWTH, ["640 / 500", "1.28 - 1", "0.28"], [1, 1], [1, 1]),
        (GROWTH, ["640 - 500", "640-500", "70 * 2", "140 / 500", "0.28"], [1, 0, 0, 1], [1, 0, 0, 1]),
        (GROWTH, ["640 - 500", "140 / 640", "0.219"], [1, 0], [1, 1]),
        (GROWTH, ["2 + 2", "640 - 500", "140 / 500", "7"], [0, 1, 1], [0, 0, 0]),
        (GROWTH, ["140", "0.28", "1 / 0", "0.28"], [0, 0, 0], [0, 0, 0]),
        (GROWTH, ["140 / 500", "0.28 + 1", "1.28 - 1", "0.28 * 1", "0.28"], [2, 0, 0, 0], [1, 0, 0, 0]),
        (GROWTH, ["500 - 640", "-140"], [0], [1]),
        (HOPS, ["Zorb", "where Quill born", "Tarn"], [1, 1], [1, 1]),
        (HOPS, ["Zorb", "maker of Zorb", "moss", "Quill born", "Tarn"], [1, 0, 0, 1], [1, 0, 0, 1]),
        (HOPS, ["Zorb", "Quill"], [1], [1]),
        (HOPS, ["xyzzy", "nothing found"], [0], [0]),
    ],
)
def test_each_judge(problem, rollout, by_reference, by_use):
    groups = played(problem, rollout)
    assert rlprm.ReferenceCallReward().score(groups) == [by_reference]
    assert rlprm.UsefulCallReward().score(groups) == [by_use]


def test_the_free_judge_reads_no_gold():
    (group,) = played(GROWTH, ["640 - 500", "140"])
    blind = rlprm.Group(Problem("p", GROWTH.query, None), group.prompt, group.prompt_ids, group.rollouts)
    assert rlprm.UsefulCallReward().score([blind]) == [[1]]


class Counts(rlprm.CallReward):
    def score(self, groups):
        return [[1] * len(rollout.calls) for rollout in groups[0].rollouts]


def credited(rewards, groups):
    """For each rollout, the advantages on its ordinary tokens, on each call's, and on tool output."""
    for credit in compute_advantages(rewards.score(groups), scale="none")[0]:
        rollout, left = credit.rollout, dict(enumerate(round(value, 4) for value in credit.on_every_token()))
        calls = [{left.pop(token) for token in call.tokens} for call in rollout.calls]
        output = {left.pop(token) for call in rollout.calls for token in call.output_tokens}
        yield set(left.values()), calls, output


def test_toolpo_lands_on_call_tokens_alone():
    groups = played(GROWTH, ["1+1", "1+2", "0.28"], ["1+1", "1+2", "1+3", "0"], ["1+1", "0"])
    assert list(credited(RewardManager([rlprm.OutcomeReward(), Counts()]), groups)) == [
        ({0.6667}, [{0.6667}] * 2, {0}),
        ({-0.3333}, [{0.6667}] * 3, {0}),
        ({-0.3333}, [{-1.3333}], {0}),
    ]


def test_a_users_rule_sees_and_replaces_the_whole_advantage_of_each_call():
    groups, reward = played(GROWTH, ["1+1", "0.28"], ["1+1", "0"]), Counts()
    reward.credit = lambda group: [[2 * value for value in member.advantages] for member in group]
    found = list(credited(RewardManager([rlprm.OutcomeReward(), reward]), groups))
    assert found == [({0.5}, [{1}], {0}), ({-0.5}, [{-1}], {0})]


def test_per_call_tells_a_good_call_from_a_bad_one_in_the_same_rollout():
    groups = played(GROWTH, ["640 - 500", "140 / 640", "0"], ["0"])
    found = list(credited(RewardManager([rlprm.ReferenceCallReward("per_call")]), groups))
    assert found == [({0}, [{0.5}, {-0.5}], {0}), ({0}, [], set())]


@given(st.lists(st.lists(st.sampled_from([0.0, 1.0]), max_size=5), min_size=2, max_size=5))
def test_a_useless_call_never_raises_a_rollouts_credit(group):
    padded, per_call = [[*group[0], 0.0], *group[1:]], credit_rule("per_call")
    assert sum(per_call.advantages(padded)[0]) <= sum(per_call.advantages(group)[0]) + 1e-9
    assert all(sum(per_call.shape([*group[0], score])) <= sum(per_call.shape(group[0])) for score in (0, 1))


def test_under_toolpo_a_useless_call_adds_nothing_to_the_count_but_shares_its_advantage():
    assert credit_rule("toolpo").advantages([[1, 0], [0]]) == [[0.5, 0.5], [-0.5]]


def test_calls_behind_one_marker_share_their_tokens():
    calls = (Call("a", {}, tokens=range(1, 3), output_tokens=range(3, 4)),) * 2
    rollout = Rollout((Step((1, 2, 3, 4), "", calls=calls),), "")
    assert Credit(rollout, [0], [1, 0]).on_every_token() == [0, 0.5, 0.5, 0]
