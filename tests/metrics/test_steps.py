import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit

from rlprm.metrics.steps import BinaryScores, evaluate
from rlprm.scorers.base import aggregate_scores
from rlprm.scorers.saved import Calibration
from rlprm.types import LabelledTrace, Query, Trace, Verdict


def scored(first_error, predicted, question="q", error=None, **about):
    labels = [True] * 3 if first_error < 0 else [*[True] * first_error, False, *[None] * (2 - first_error)]
    errors = tuple(error if label is False else None for label in labels)
    item = LabelledTrace(Trace(Query(question), ("a", "b", "c")), tuple(labels), errors, about=about)
    return item, [0.1 if index == predicted else 0.9 for index in range(3)]


def test_processbench_f1():
    metrics = evaluate([scored(*pair) for pair in zip([1, 0, 2, -1, -1], [1, 2, 2, -1, 0], strict=True)])
    found = [metrics[key] for key in ("accuracy_on_flawed", "accuracy_on_sound", "f1")]
    assert found == pytest.approx([0.6667, 0.5, 0.5714], abs=1e-3)
    assert (metrics["steps"], metrics["wrong_steps"]) == (12, 3)
    assert evaluate([scored(1, 0), scored(-1, 0)])["f1"] == 0
    assert evaluate([scored(1, 1)])["f1"] is None


def test_a_step_without_a_score_is_a_miss_and_is_counted():
    metrics = evaluate([(scored(-1, -1)[0], [0.9, None, None]), scored(0, 0)])
    assert (metrics["accuracy_on_sound"], metrics["steps"], metrics["unscored_steps"]) == (0, 2, 2)


def test_ece_and_brier():
    binary = BinaryScores([(0.9, True), (0.8, False), (0.3, False), (0.1, False)], bins=2)
    assert (binary.ece(), binary.brier()) == pytest.approx((0.275, 0.1875))
    assert BinaryScores([(1.0, True), (0.95, False)]).reliability() == [{"steps": 2, "score": 0.975, "right": 0.5}]


@given(st.lists(st.tuples(st.sampled_from([0, 0.2, 0.5, 0.7, 1]), st.booleans(), st.integers(1, 3)), max_size=20))
def test_resampled_metrics_are_scikit_learns_on_the_repeated_items(items):
    binary, counts = BinaryScores([item[:2] for item in items]), np.array([item[2] for item in items])
    repeated = BinaryScores([(score, label) for score, label, count in items for _ in range(count)])
    assert (repeated.auroc() is None) == (len({label for _, label, _ in items}) < 2)
    assert binary.resampled_auroc(counts) == pytest.approx(repeated.auroc())
    assert binary.resampled_brier(counts) == pytest.approx(repeated.brier())


def test_slices_and_intervals_that_repeated_questions_do_not_narrow():
    rows = [
        scored(n % 3 - 1, n % 4 - 1, f"q{n}", error="ab"[n % 2], domain="xy"[n % 2], generator="m") for n in range(40)
    ]
    once, repeated = evaluate(rows), evaluate(rows * 5)
    assert once["auroc_interval"][0] < once["auroc"] < once["auroc_interval"][1]
    assert repeated["auroc_interval"] == pytest.approx(once["auroc_interval"])
    assert (once["by_domain"]["x"]["traces"], once["by_generator"]["m"]["traces"]) == (20, 40)
    assert sum(own["wrong_steps"] for own in once["by_error"].values()) == once["wrong_steps"]


@pytest.mark.parametrize(("method", "bias"), [("temperature", 0), ("platt", 1), ("isotonic", 1)])
def test_calibration_mends_overconfidence_on_fresh_steps(method, bias):
    rng = np.random.default_rng(0)
    truth = rng.uniform(0.05, 0.95, 6000)
    scores, labels = expit(3 * logit(truth) + 3 * bias), rng.random(6000) < truth
    calibration = Calibration.fit(method, scores[:3000], labels[:3000])
    before, after = (
        BinaryScores([*zip(map(f, scores[3000:]), labels[3000:], strict=True)]) for f in (float, calibration)
    )
    assert after.ece() < 0.04 < 0.1 < before.ece()
    assert method == "isotonic" or calibration.temperature == pytest.approx(3, rel=0.15)


def test_no_calibration_reverses_the_order_of_scores():
    calibration = Calibration.fit("platt", [0.1, 0.9], [True, False])
    assert calibration(0.1) < calibration(0.9)


def test_totals():
    verdict = Verdict((0.9, 0.6, 0.3), trajectory=0.8)
    rules = {"min": 0.3, "product": 0.162, "last": 0.3, "mean": 0.6, "mean_and_trajectory": 1.4}
    assert {rule: aggregate_scores(verdict, rule) for rule in rules} == pytest.approx(rules)
    assert aggregate_scores(Verdict((0.8, 0.4, 0.6)), "geometric_mean") == pytest.approx(0.5769, abs=1e-3)
    assert (aggregate_scores(Verdict(()), "min"), aggregate_scores(Verdict((0.5, None)), "min")) == (0, None)
