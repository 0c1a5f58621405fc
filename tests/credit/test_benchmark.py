"""The toy tasks and the published rules that benchmarks/credit.py compares."""

from importlib import import_module
from pathlib import Path
from random import Random
from statistics import fmean

import pytest
from pytest import approx
from scipy.special import expit
from tiny import rollout

import rlprm


@pytest.fixture
def credit(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("credit")


def members(outcomes, scores, advantages):
    return [
        rlprm.ScoredRollout(rollout("a"), [score], [advantage], bool(right), float(right))
        for right, score, advantage in zip(outcomes, scores, advantages, strict=True)
    ]


def test_papo_ranks_only_the_right_answers(credit):
    found = credit.papo(members([1, 1, 0, 0], [0.9, 0.5, 0.8, 0.1], [1, 1, -1, -1]))
    assert found == approx([2, 0, -1, -1], abs=1e-3)


def test_prof_drops_the_least_consistent_and_leaves_a_balance(credit):
    found = credit.prof(members([1] * 5 + [0] * 3, [0.1, 0.2, 0.3, 0.4, 0.5, 0.1, 0.2, 0.3], [0] * 8))
    assert found == approx([0, 0, 0, 1, 1, -1, -1, 0], abs=1e-3)


def test_prime_leaves_each_rollout_out_of_its_own_baseline(credit):
    """Rewards of 0.2, 0.4 and -0.1, -0.3 become 0.3, 0.7 and -0.3, -0.7, and then returns."""
    group = [rlprm.ScoredRollout(rollout("a", "b"), list(expit(own)), [0, 0]) for own in ([0.2, 0.4], [-0.1, -0.3])]
    right, wrong = credit.ImplicitPRM.credit(group)
    assert right == approx([1, 0.7], abs=1e-4) and wrong == approx([-1, -0.7], abs=1e-4)


@pytest.mark.parametrize("kind", ["chain", "repair"])
def test_only_a_repairable_mistake_often_leaves_the_answer_right(credit, kind):
    task, lucky = credit.Task(kind, 4), []
    for seed in range(400):
        prompt, solution, answer = task.draw(Random(seed))
        assert all(right for _, right in task.judge(prompt, solution.splitlines()))
        assert len(credit.tokenizer().encode(solution)) + 1 == task.tokens
        _, flawed, found = task.draw(Random(seed), mistakes=True)
        if not all(right for _, right in task.judge(prompt, flawed.splitlines())):
            lucky.append(found == answer)
    assert (fmean(lucky) > 0.12) == (kind == "repair")


@pytest.mark.parametrize("error", [0, 0.25, 0.5])
def test_the_scorer_errs_at_its_rate_and_always_on_the_same_steps(credit, error):
    task = credit.Task("chain", 8)
    drawn = [task.draw(Random(seed)) for seed in range(100)]
    traces = [rlprm.Trace(rlprm.Query(prompt), tuple(solution.splitlines()[:-1])) for prompt, solution, _ in drawn]
    verdicts = credit.Scorer(task, error, 0).score(traces)
    assert fmean(score < 0.5 for verdict in verdicts for score in verdict.scores) == approx(error, abs=0.1)
    assert credit.Scorer(task, error, 0).score(traces[::-1]) == verdicts[::-1]
