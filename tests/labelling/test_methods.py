from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import byte_tokenizer, continuation, problem

from rlprm.labelling import Solution
from rlprm.labelling.labeller import Labeller, LabelSettings, best_traces
from rlprm.labelling.methods import (
    Completer,
    FinPrmSettings,
    MonteCarloSettings,
    consensus,
    fin_prm_labels,
    judge_labels,
    monte_carlo_labels,
    step_score,
)
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rollout.backend import Sampling
from rlprm.rollout.chains import Chains, FrozenPolicy
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import StepSettings
from rlprm.scorers.judge import Judge, JudgeReply, JudgeSettings
from rlprm.types import Passage, Verdict


def label_curve(curve, form, probes=None):
    def values(prefixes):
        (probes if probes is not None else []).extend(length for _, length in prefixes)
        return [curve[length] for _, length in prefixes]

    solution = Solution(problem(), ("step",) * (len(curve) - 1), correct=curve[-1] > 0)
    return monte_carlo_labels([solution], values, MonteCarloSettings(form=form))[0]


@pytest.mark.parametrize(
    ("form", "labels"), [("hard", (1, 1, 1, 0)), ("ratio", (1, 0, 1, 0)), ("effective", (1, 0, 1, 0))]
)
def test_stepwisers_forms(form, labels):
    assert label_curve([0.5, 0.75, 0.25, 0.25, 0], form).labels == labels


def test_soft_labels_are_the_values_and_hard_ones_end_at_the_first_error():
    assert label_curve([0.5, 0.5, 0, 0.25, 0], "soft").soft == (0.5, 0, 0.25, 0)
    assert label_curve([0.5, 0.5, 0, 0.25, 0], "hard").labels == (True, False, None, None)


@pytest.mark.parametrize(("form", "curve"), [("hard", [0, 0, 0]), ("bisect", [0, 0, 0]), ("ratio", [1, 1, 1])])
def test_a_problem_that_says_nothing_about_steps_is_kept_without_labels(form, curve):
    item = label_curve(curve, form)
    assert item.labels == (None, None) and "solved" in item.about["dropped"]


def test_bisection_probes_4_6_7_for_an_error_in_step_7():
    probes = []
    assert label_curve([0.5] * 7 + [0, 0], "bisect", probes).first_error == 6
    assert probes == [0, 4, 6, 7]


@given(st.integers(1, 12), st.integers(0, 12))
def test_bisection_agrees_with_trying_every_prefix(sound, flawed):
    curve = [0.5] * (sound + 1) + [0] * flawed
    assert label_curve(curve, "bisect").labels == label_curve(curve, "hard").labels


def test_completions_go_on_from_the_prefix_and_are_sampled_once():
    tokenizer, prefixes = byte_tokenizer(), []

    def extend(requests, _):
        prefixes.extend(texts := [tokenizer.decode(request.prefix) for request in requests])
        right = [text.endswith("good\n") and r.seed[-1] in (0, 3) for text, r in zip(texts, requests, strict=True)]
        return [continuation(tokenizer.encode(f"Answer: {3 if each else 4}<|end|>")) for each in right]

    chains = Chains(Prompter(tokenizer), Sampling(32, (256,)), StepSettings(), 1)
    values = Completer(FrozenPolicy("p", SimpleNamespace(extend=extend), chains), OutcomeReward(), 4, seed=0)
    solution = Solution(problem(), ("good", "bad", "Answer: 3"), correct=True)
    assert values([(solution, n) for n in (1, 2, 3, 1)]) + values([(solution, 2)]) == [0.5, 0, 1, 0.5, 0]
    assert len(prefixes) == 8


def judge_that(says, prompts=None, knowledge=()):
    def write(asks, verdict):
        (prompts if prompts is not None else []).extend(prompt for prompt, _ in asks)
        return [JudgeReply(says(prompt), 1) for prompt, _ in asks]

    judge = Judge(JudgeSettings(model="unused"), knowledge)
    judge.model = SimpleNamespace(generate=write)
    return judge


def faults_bad_steps(prompt):
    return {'"bad"': "It is bad.\nVerdict: no", '"odd"': "Who knows?"}.get(
        prompt.rpartition("Step: ")[2], "Verdict: yes"
    )


def test_a_judge_labels_with_the_gold_answer_and_the_evidence_but_scores_without_the_gold():
    prompts = []
    judge = judge_that(faults_bad_steps, prompts, [Passage("1", "Adding 1 and 2 is easy.")])
    steps = [("a", "bad", "c"), ("a", "b"), ("odd", "bad"), ("bad", "odd")]
    flawed, missed, silent, late = judge_labels([Solution(problem(answer="77"), s, False) for s in steps], judge)
    assert (flawed.labels, flawed.critiques[1], late.labels) == ((True, False, None), "It is bad.", (False, None))
    assert "found no error" in missed.about["dropped"] and "no verdict" in silent.about["dropped"]
    assert all("77" in prompt and "is easy" in prompt for prompt in prompts)
    prompts.clear()
    judge.score([flawed.trace])
    assert prompts and not any("77" in prompt for prompt in prompts)


def test_consensus_catches_a_right_answer_by_wrong_steps():
    solution = Solution(problem(), ("a", "b"), correct=True)
    sound, flawed = solution.labelled([True, True]), solution.labelled([True, False])
    assert consensus(solution, sound, sound).labels == (True, True)
    assert consensus(solution, flawed, flawed).labels == (True, False)
    lucky = consensus(solution, sound, flawed)
    assert (lucky.labels, lucky.about["dropped"]) == ((None, None), "a right answer by wrong steps")


def test_fin_prm_labels():
    assert (step_score(0.25, 0.8, 0.5), step_score(0.125, 0.6, 0.5)) == pytest.approx((0.5672, 0.4473), abs=1e-3)
    knowledge = [Passage(name, f"{name} = x") for name in ("Equity", "Net debt", "Goodwill")]
    asked = problem("Find equity and net debt.")
    solutions = [
        Solution(asked, ("equity is 3", "bad"), True),
        Solution(replace(asked, columns={"terms": ["a b", "bad"]}), ("net",), True),
    ]
    judge = judge_that(faults_bad_steps, knowledge=knowledge)
    half, none = fin_prm_labels(solutions, lambda prefixes: [0.25] * len(prefixes), judge, FinPrmSettings())
    assert (half.labels, half.about["coverage"], half.trajectory) == ((True, False), 0.5, True)
    assert (none.about["coverage"], none.trajectory) == (0, False)


def test_a_rollout_that_was_cut_off_is_neither_labelled_nor_selected():
    tokenizer = byte_tokenizer()
    backend = SimpleNamespace(extend=lambda rs, _: [continuation(tokenizer.encode("good\nAnswer: 5\nand"))] * len(rs))
    policy = FrozenPolicy("p", backend, Chains(Prompter(tokenizer), Sampling(32, (256,)), StepSettings(), 1))
    (item,) = Labeller(LabelSettings(samples=1), policy, OutcomeReward()).batch([problem()], 0)
    assert (item.labels, item.about["dropped"]) == ((None, None), "it was cut off")
    keen = SimpleNamespace(score=lambda traces: [Verdict((1, 1)) for _ in traces])
    assert not best_traces([item], keen, "min", 1) and best_traces([replace(item, about={})], keen, "min", 1)
