"""The toy world and the statistics of benchmarks/methods.py."""

from importlib import import_module
from pathlib import Path
from random import Random

import pytest
from pytest import approx


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    monkeypatch.setenv("TQDM_DISABLE", "")  # so that what the script sets is undone
    return import_module


def test_the_interval_is_of_paired_differences(benchmark_module):
    row = benchmark_module("methods").summary("m", [(10, 11), (50, 52), (90, 93)])
    assert row == approx({"method": "m", "baseline": 50, "result": 52, "low": -0.48, "high": 4.48, "seeds": 3})


def test_scorers_learn_from_other_documents_than_they_are_measured_on(benchmark_module):
    scorers, world = benchmark_module("methods_scorers"), benchmark_module("methods_world")
    traces = scorers.labelled("labels", 200, 4)
    assert world.HOME not in {each.trace.query.document for each in traces}
    steps = [pair for each in traces for pair in zip(each.trace.steps, each.labels, strict=True)]
    assert {step[0] for step, is_right in steps if not is_right} == set(world.LOCAL)


def test_a_gold_answer_follows_from_the_facts_and_policies_are_taught_to_miss_it(benchmark_module):
    world, rng = benchmark_module("methods_world"), Random(0)
    taught_rightly = []
    for problem in world.problems("test", 200, 4):
        *lines, answer = world.solve(problem.query.question, world.as_taught(rng))
        taught_rightly.append(world.true_lines().issuperset(lines))
        assert not taught_rightly[-1] or answer == f"Answer: {problem.reference.answer}"
    assert 60 < sum(taught_rightly) < 110
