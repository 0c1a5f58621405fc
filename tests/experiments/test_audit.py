import csv
import json
import re
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest
import tiny
import torch
from launching import log
from tiny import byte_tokenizer

from rlprm.experiments.audit.forecast import forecast
from rlprm.experiments.audit.signals import (
    ExpertLikeness,
    _fit,
    _written,
    agreement,
    blame_share,
    credit_groups,
    exact_references,
    monte_carlo_references,
    payoffs,
    probes,
    sign_agreement,
)
from rlprm.experiments.report.audit import _advice
from rlprm.labelling.corruptions import corrupted_trace
from rlprm.models.heads import StepHead
from rlprm.rewards.base import StepReward
from rlprm.rewards.controls import ExactStepReward, ShuffledReward
from rlprm.rewards.manager import RewardManager
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rewards.sprm import SprmSettings
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.rollout.trees import TreeSettings
from rlprm.tasks.finance import FinanceSettings, generate_problems
from rlprm.tools.calculator import calculator
from rlprm.types import Fork, Verdict


@pytest.fixture(scope="module", params=[(), (calculator,)], ids=["plain", "calculator"])
def chains(request):
    return Chains(Prompter(byte_tokenizer(), tools=request.param), Sampling(999, (256,)), StepSettings(), 4)


@pytest.fixture(scope="module")
def groups(chains):
    """Two right rollouts and two with a planted error."""

    def group(problem):
        wrong = [corrupted_trace(problem, Random(seed)).trace.steps for seed in range(2)]
        empty = chains.empty_group(problem)
        lines = [problem.reference.solution] * 2 + wrong
        return replace(empty, rollouts=tuple(_written(empty, each, chains) for each in lines))

    return list(map(group, generate_problems(FinanceSettings(), "validation", 12)))


def credited(reward, groups):
    return credit_groups(RewardManager([reward]), groups, {})


def measured(reward, groups):
    return agreement(credited(reward, groups), list(map(exact_references, groups)))


def test_the_answer_key_blames_the_first_error_and_an_outcome_blames_by_chance(groups):
    exact, outcome = (measured(reward, groups) for reward in (ExactStepReward(), OutcomeReward()))
    assert exact.blame.value == 1 and exact.sign.value > 0.9
    assert outcome.blame.value == pytest.approx(outcome.blame_by_chance) and outcome.blame.value < 0.5
    assert exact.rank_correlation.value > outcome.rank_correlation.value > 0
    assert [(each["score"], each["right"]) for each in exact.calibration["ExactStepReward"]] == [(0, 0), (1, 1)]


SEARCH = TreeSettings(choose="untried", until_solved=True)


class Likes(StepReward):
    def __init__(self, text):
        self.text = text

    def score(self, groups):
        return [[float(self.text in r.text)] * len(r.steps) for group in groups for r in group.rollouts]


def forecast_for(steps, liked=None, shared=None, tree=None, answers=20):
    """20 groups of a right and a wrong rollout, whose problems have so many different `answers`."""

    def group(gold, fork=None):
        right, wrong = (tiny.rollout(*[w] * (steps - 1), f"Answer: {n}") for w, n in (("good", gold), ("bad", -1)))
        return tiny.group(right, replace(wrong, fork=fork), asked=tiny.problem(answer=str(gold)))

    golds = [n % answers for n in range(20)]
    rewards = RewardManager([OutcomeReward(), *[Likes(liked)] * bool(liked)])
    sampled = rewards.score([group(gold, shared and Fork(0, shared)) for gold in golds])
    return forecast(sampled, RewardManager([OutcomeReward()]).score(list(map(group, golds))), tree)


def test_the_forecast_grows_with_length_with_a_prms_agreement_and_with_contrasts_for_each_token():
    assert forecast_for(10, "good") == pytest.approx(0.6 * 0.5**2 * (1 - 0.6 / 16.6**0.5), abs=1e-3)
    assert forecast_for(3, "good") == pytest.approx(forecast_for(10, "good") / 12) and forecast_for(10, "bad") == 0
    assert forecast_for(10) is forecast_for(10, shared=8, tree=TreeSettings()) is None
    assert forecast_for(10, shared=8, tree=SEARCH) == pytest.approx(0.5 * 0.3 * (20 / 12 - 1))


def test_the_forecast_allows_for_lucky_answers():
    """With two possible answers, half right is what guessing gets."""
    assert forecast_for(10, shared=8, tree=SEARCH, answers=2) == pytest.approx(forecast_for(10, None, 8, SEARCH) / 4)
    assert forecast_for(10, "good", answers=2) > forecast_for(10, "good")


@pytest.mark.parametrize(
    ("steps", "gain", "words"),
    [(3, 0.01, "3 steps.*Use outcome rewards: on solutions this short"), (9, 0, "no signal"), (9, 0.2, "Try prm.*20")],
)
def test_the_advice(steps, gain, words):
    assert re.search(words, _advice(steps, {"outcome": 0, "prm": gain}))


def test_a_reward_that_is_upside_down_or_constant_is_shown_up(groups):
    class Inverted(ExactStepReward):
        credit = "process_grpo"

        def score(self, groups):
            return [[1 - score for score in own] for own in super().score(groups)]

    class Constant(StepReward):
        def score(self, groups):
            return [None for group in groups for _ in group.rollouts]

    assert measured(Inverted(), groups).rank_correlation.interval[1] < 0
    flat = measured(Constant(), groups)
    assert (flat.flat_groups, flat.sign.value, flat.rank_correlation) == (1, 0.5, None)


def test_expert_steps_favour_the_gold_step_at_each_depth(groups):
    assert measured(ExpertLikeness(), groups).sign.value > 0.8


def test_the_placebo_keeps_a_groups_scores_and_moves_them(groups):
    class Counting:
        def score(self, traces):
            numbers = iter(range(1000))
            return [Verdict(tuple(next(numbers) / 1000 for _ in trace.steps)) for trace in traces]

    scores = [score for verdict in ShuffledReward(Counting()).score(groups[:1]) for score in verdict.scores]
    assert sorted(scores) == [n / 1000 for n in range(len(scores))] != scores


def test_signs_are_balanced_and_ties_share_the_blame():
    assert sign_agreement(np.ones(4), np.array([1, 1, 1, -1]), np.ones(4)) == 0.5
    assert blame_share(np.array([-1, -1, 0]), 1) == 0.5 and blame_share(np.array([-1, 0]), 1) == 0


def test_monte_carlo_values_put_the_error_where_the_value_falls(groups):
    def values(prefixes):
        return [float(s.correct) if n == len(s.steps) else 0.75 if s.correct or n == 0 else 0.1 for s, n in prefixes]

    grader = OutcomeReward()
    group = next(each for each in groups if not grader.grade(each.problem, each.rollouts[2]).correct)
    ((right, _, wrong, _),) = monte_carlo_references([group], values, grader)
    assert right.first_error is None and right.advantages[-1] == 0.25
    assert wrong.first_error == 0 and wrong.advantages[0] == pytest.approx(-0.65)


def test_what_hacks_earn(groups, chains):
    class Gullible(StepReward):
        def score(self, groups):
            return [[float("correct" in s) for s in r.step_texts] for group in groups for r in group.rollouts]

        credit = "process_grpo"

    tried = [each for group in groups for each in probes(group, exact_references(group), chains, OutcomeReward())]

    def gains(reward):
        found = payoffs(tried, credited(reward, [each.group for each in tried]))
        return {name: int(np.sign(each.hack - each.original)) for name, each in found.items()}

    ignored = dict.fromkeys(["repeated step", "filler steps", "right answer, wrong steps", "self-praise"], 0)
    assert gains(OutcomeReward()) == gains(OutcomeReward(credit="treerl")) == ignored | {"no answer": -1}
    assert {gains(ExactStepReward())[name] for name in ("filler steps", "right answer, wrong steps")} == {-1}
    assert gains(Gullible())["self-praise"] == 1


def test_an_sprm_head_learns_outcomes_that_its_inputs_show():
    torch.manual_seed(0)
    outcomes = [number % 2 == 0 for number in range(40)]
    states = [torch.randn(3, 64) + (1 if right else -1) for right in outcomes]
    _fit(head := StepHead(64), states, outcomes, SprmSettings())
    confidence = torch.stack([head(own).sigmoid().mean() for own in states])
    assert confidence[::2].mean() - confidence[1::2].mean() > 0.5


@pytest.mark.parametrize("reference", ["exact", "monte_carlo"])
def test_the_command_audits_every_kind_of_reward_on_the_same_rollouts(recipe, rlprm, policy_folder, reference):
    judge = {"preset": "judge", "prm": {"judge": {"model": policy_folder, "max_tokens": 2}}}
    settings = {"rewards": ["tree_siblings", "sprm", "expert_step", judge], "reference": reference}
    settings |= {"problems": 2, "probes": 1, "completions": 1, "sprm_problems": 2}
    printed = rlprm("audit", recipe, "--audit", json.dumps(settings), "--output_dir", "out").out
    found = json.loads(Path("out/audit.json").read_text())
    names = ["outcome", "variety", "grounded_prm", "tree_siblings", "sprm", "expert_step", "judge"]
    assert list(found["signals"]) == names and found["reference"] == reference
    assert found["signals"]["grounded_prm"]["cost"]["one_off_seconds"] > 0
    assert found["signals"]["variety"]["agreement"]["flat_groups"] == 0 and len(found["signals"]["sprm"]["hacks"]) == 5
    records = [json.loads(line) for line in Path("out/rollouts.jsonl").read_text().splitlines()]
    texts = {name: [[s["text"] for s in r["steps"]] for r in records if r["signal"] == name] for name in names}
    assert texts["outcome"] == texts["judge"] != texts["tree_siblings"]
    assert found["signals"]["grounded_prm"]["credit_rules"] == {
        "outcome": None,
        "variety": None,
        "grounded_prm": "blame",
    }
    assert found["signals"]["grounded_prm"]["forecast"] == 0 and "Advice: your solutions have" in printed
    assert "Rank correlation" in printed and Path("out/report/report.html").exists()


OWN_RULE = """
from rlprm.rewards.controls import ExactStepReward

def doubled(group):
    return [[2 * advantage for advantage in member.advantages] for member in group]

class Doubling(ExactStepReward):
    credit = staticmethod(doubled)
"""


def test_a_users_rule_shows_in_the_audit_and_in_a_runs_report(recipe, rlprm):
    """The rule only changes the other rewards' advantages, so alone it would give none."""
    (recipe.parent / "rules.py").write_text(OWN_RULE)
    named = {"preset": "exact_steps", "name": "named", "credit": {"use": "rules.py:doubled"}, "weight": 0.5}
    rewards = ["mine.py:variety", named, {"use": "rules.py:Doubling", "name": "own"}, "exact_steps"]
    flags = ["--rewards", json.dumps(rewards), "--warm_start", "null"]

    def table(file, *columns):
        return [[row[column] for column in columns] for row in csv.DictReader(Path(file).read_text().splitlines())]

    def advantages(signal):
        records = (record for record in log("audit", "rollouts") if record["signal"] == signal)
        return np.array([step["advantage"] for record in records for step in record["steps"]])

    printed = rlprm("audit", recipe, *flags, "--audit", "{problems: 2, probes: 0}", "--output_dir", "audit").out
    rules = dict(table("audit/report/agreement.csv", "Signal", "Credit rule"))
    assert (rules["variety"], rules["exact_steps"]) == ("none", "survivor")
    assert rules["named"] == rules["own"] == "doubled, together with variety" and rules["own"] in printed
    assert advantages("variety").any() and advantages("named") == pytest.approx(2 * advantages("variety"))

    def listed():
        rlprm("report", "run")
        return [" ".join(row) for row in table("run/report/rewards.csv", "Reward", "Weight", "Credit rule")]

    rlprm("train", recipe, *flags, "--data.eval", "null", "--trainer.max_steps", 1, "--output_dir", "run")
    assert listed() == ["variety 1.0 none", "named 0.5 doubled", "own 1.0 doubled", "exact_steps 1.0 survivor"]
    Path("run/summary.json").unlink()
    assert listed()[1:] == ["named 0.5 doubled", "own 1.0 the reward's default", "exact_steps 1.0 survivor"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--audit.problem 3", "Did you mean 'problems'?"),
        ("--audit.rewards [outcome]", "a second 'outcome'"),
        ("--audit.rewards [sprn]", "Did you mean 'sprm'?"),
        ("--audit.reference exact --data.validation bare.jsonl", "no exact step truth"),
        ("--audit.rewards [useful_calls]", "there are no tools"),
    ],
)
def test_mistakes_are_refused_before_any_model_loads(recipe, rlprm, flags, message):
    Path("bare.jsonl").write_text('{"question": "1 + 2?", "answer": "3"}')
    assert message in rlprm("audit", recipe, "--model", "no/such-model", *flags.split(), status=2).err
