"""Users' own credit rules and step splitters, from Python and from a recipe."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import END, byte_tokenizer, continuation, group, rollout

import rlprm
from rlprm.config.resolve import parse_overrides, read_recipe
from rlprm.experience.advantages import compute_advantages, is_flat
from rlprm.pipeline.train.rl import prepare
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.steps import Draft, cut_steps

ROLLOUTS = rollout("a", "Answer: 3"), rollout("a", "Answer: 4"), rollout("a", "b", truncated=True)
MINE = """
def constant(group, value=0.25):
    return [value] * len(group)

class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, group):
        return [self.value] * len(group)

def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]
"""


class Steps(rlprm.StepReward):
    def __init__(self, credit):
        self.credit = credit

    def score(self, groups):
        return [[0.9, 0.8], [0.9, 0.1], [0.7]]


def scored(*rules, weight=1):
    rewards = [rlprm.OutcomeReward(truncated=-1), *map(Steps, rules)]
    return RewardManager(rewards, [1, *[weight] * len(rules)]).score([group(*ROLLOUTS)])


def advantages(*rules, weight=1):
    return [credit.steps for credit in compute_advantages(scored(*rules, weight=weight), scale="none")[0]]


def test_a_rule_sees_outcomes_beside_step_scores_and_grpos_advantages():
    seen = []
    advantages(lambda group: seen.extend(group) or [0] * 3)
    assert [(each.correct, each.reward, each.scores, each.advantages) for each in seen] == [
        (True, 1, [0.9, 0.8], [1, 1]),
        (False, 0, [0.9, 0.1], [0, 0]),
        (False, -1, [0.7, None], [-1, -1]),
    ]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_what_a_rule_returns_is_the_whole_advantage_and_weight_scales_the_change(kind):
    def rule(group):
        return [kind([3.0, 5.0]), 2, kind([-1.0, -1.0])]

    assert advantages(rule) == [[3, 5], [2, 2], [-1, -1]]
    assert advantages(rule, weight=0.5) == [[2, 3], [1, 1], [-1, -1]]
    assert advantages(rule, weight=0) == advantages()


def test_a_later_rule_can_gate_an_earlier_ones_credit():
    def only_wrong(group):
        return [0 if member.correct else member.advantages for member in group]

    assert advantages("survivor", only_wrong) == [[0, 0], *advantages("survivor")[1:]] != advantages(only_wrong)


def test_a_group_that_a_rule_filters_out_is_flat():
    assert is_flat(*scored(lambda group: [0] * 3)) and not is_flat(*scored())


def test_a_rule_on_a_whole_rollout_reward_takes_the_place_of_grpos():
    reward = rlprm.OutcomeReward(credit=lambda group: [2 * member.scores[-1] for member in group])
    (credits,) = compute_advantages(RewardManager([reward]).score([group(*ROLLOUTS)]))
    assert [credit.steps for credit in credits] == [[2, 2], [0, 0], [-1, -1]]


@pytest.mark.parametrize(
    "returned", [None, 1.0, [0, 0], [[0], 0, 0], [[0, None], 0, 0], [None] * 3, [float("inf")] * 3, ["no"] * 3]
)
def test_a_malformed_result_names_the_rule(returned):
    def mine(group):
        return returned

    with pytest.raises(rlprm.UserError, match=r"'mine' returned .* lengths \[2, 2, 2\]"):
        advantages(mine)


@pytest.fixture
def job(recipe, tmp_path, monkeypatch):
    (recipe.parent / "rules.py").write_text(MINE)
    (about := tmp_path / "site" / "shiny-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: shiny\nVersion: 1\n")
    points = "[rlprm.credit_rules]\nshiny = shiny_rules:constant\n[rlprm.step_splitters]\nshiny = shiny_rules:halves\n"
    (about / "entry_points.txt").write_text(points)
    (about.parent / "shiny_rules.py").write_text(MINE)
    monkeypatch.syspath_prepend(about.parent)
    return lambda *flags: prepare(*read_recipe(str(recipe), parse_overrides(flags)))


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("credit rules.py:constant", 0.25),
        ("credit shiny", 0.25),
        ("credit.use shiny_rules:constant", 0.25),
        ("credit rules.py:constant credit.options.value 2", 2),
        ("credit.threshold 0.4 credit.use rules.py:Constant credit.options.value 2", 2),
        ("credit.options.value 2 credit.use rules.py:Constant", 2),
    ],
)
def test_each_way_to_name_a_rule(job, flags, value):
    words = [re.sub("^credit", "--rewards.grounded_prm.credit", word) for word in flags.split()]
    assert advantages(job(*words).recipe.rewards[2].credit) == [[value] * 2] * 3


@pytest.mark.parametrize("name", ["rules.py:halves", "shiny_rules:halves", "shiny"])
def test_each_way_to_name_a_splitter(job, name):
    assert cut("abcdefgh", job("--steps.split", name).recipe.steps).step_texts == ("abcd", "efgh")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rewards.grounded_prm.credit survivr", "no credit rule 'survivr'. Did you mean 'survivor'?"),
        ("--rewards.grounded_prm.credit absent.py:rule", "not beside the recipe"),
        ("--rewards.grounded_prm.credit rules.py:constnt", "Did you mean 'constant'?"),
        ("--rewards.grounded_prm.credit rules.py:Constant", "options do not suit Constant"),
        ("--rewards.grounded_prm.credit shiny --rewards.2.credit.options.valu 1", "unexpected keyword argument 'valu'"),
        ("--rewards.grounded_prm.credit shiny --trainer.preset ppo", "Use GRPO"),
        ("--steps.split lines", "no step splitter 'lines'. Did you mean 'line'?"),
        ("--steps.split absent.py:split", "not beside the recipe"),
        ("--steps.split math:pi", "no function"),
    ],
)
def test_mistakes_are_refused_before_any_model_loads(job, flags, message):
    with pytest.raises(rlprm.UserError, match=re.escape(message)):
        job(*flags.split())


def test_a_recipe_trains_with_its_own_rule_and_splitter_and_its_saved_copy_finds_them(job, recipe, rlprm):
    rewards = json.dumps([{"preset": "exact_steps", "credit": {"use": "rules.py:constant", "options": {"value": 2}}}])
    quick = [
        "--warm_start",
        "null",
        "--data.validation",
        "null",
        "--data.eval",
        "null",
        "--steps.split",
        "rules.py:halves",
    ]
    rlprm("train", recipe, "--rewards", rewards, *quick, "--output_dir", "out")
    rows = [json.loads(line) for line in Path("out/rollouts.jsonl").read_text().splitlines()]
    assert {step["advantage"] for row in rows for step in row["steps"]} == {2}
    assert max(len(row["steps"]) for row in rows) == 2
    assert f"{recipe.parent}/rules.py:constant" in rlprm("train", "out/recipe.yaml", "--dry-run").out


def cut(text, steps, ended=True):
    draft = Draft()
    draft.add(continuation(byte_tokenizer().encode(text) + [END] * ended))
    return cut_steps(draft, byte_tokenizer(), steps)


SENTENCES = rlprm.StepSettings(split=lambda text: text.split(". "), min_tokens=1)


def test_what_a_splitter_drops_stays_with_the_step_before_but_for_spaces():
    assert [step.text for step in cut("One. One. Two", SENTENCES).steps] == ["One.", " One.", " Two"]
    assert cut("One. Tw", SENTENCES, ended=False).step_texts == ("One.",)


@given(st.text("ab. \n日", min_size=1, max_size=30))
def test_a_splitters_steps_cover_the_text(text):
    assert cut(text, SENTENCES).text == text


@pytest.mark.parametrize("returned", [None, "ab cd", ["AB"], ["cd", "ab"], [2]])
def test_a_malformed_split_names_the_splitter(returned):
    def mine(text):
        return returned

    with pytest.raises(rlprm.UserError, match="'mine' returned"):
        cut("ab cd", rlprm.StepSettings(split=mine))
