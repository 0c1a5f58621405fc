"""The study's statistics, on simulated studies whose truth is known."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import ttest_1samp

from rlprm.metrics.estimates import crossed_mean, holm

TRIALS = 2000


def simulated(rng, seeds, problems=300, gap=0.0, seed_noise=0.3, arm_by_problem=0.0):
    """Two arms share the problems' difficulty and each seed's warm start. Effects are in logits."""
    shared = rng.normal(1, 1.5, problems) + rng.normal(0, 0.3, (seeds, 1))

    def arm(lift):
        own = rng.normal(0, seed_noise, (seeds, 1)) + rng.normal(0, arm_by_problem, problems)
        return (rng.random((seeds, problems)) < expit(shared + own + lift)).astype(float)

    return arm(gap) - arm(0)


def studies(**world):
    rng = np.random.default_rng(0)
    return [crossed_mean(simulated(rng, **world)) for _ in range(TRIALS)]


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("world", [{"seed_noise": 0}, {}, {"seed_noise": 1}, {"arm_by_problem": 1}], ids=str)
def test_identical_arms_are_called_different_in_about_one_study_in_twenty_at_most(seeds, world):
    called = np.mean([each.p_value < 0.05 for each in studies(seeds=seeds, **world)])
    print(f"{seeds} seeds, {world}: {called:.1%}")
    assert called <= 0.055


def test_among_nine_identical_arms_any_is_called_in_one_study_in_twenty_at_most():
    rng = np.random.default_rng(0)

    def any_called():
        world = {"seeds": 3, "problems": 1000, "arm_by_problem": 1}
        return min(holm([crossed_mean(simulated(rng, **world)).p_value for _ in range(9)])) < 0.05

    called = np.mean([any_called() for _ in range(500)])
    print(f"any of nine: {called:.1%}")
    assert called <= 0.05


def test_ignoring_seeds_would_call_far_more():
    rng = np.random.default_rng(0)
    assert np.mean([ttest_1samp(simulated(rng, 5).mean(0), 0).pvalue < 0.05 for _ in range(300)]) > 0.2


def test_a_planted_gap_of_the_detectable_size_is_found_about_four_times_in_five():
    found = studies(seeds=5, gap=0.8)
    gap, detectable = (np.mean([getattr(each, name) for each in found]) for name in ("mean", "detectable"))
    power = np.mean([each.p_value < 0.05 and each.mean > 0 for each in found])
    covered = np.mean([each.interval[0] < gap < each.interval[1] for each in found])
    print(f"gap {gap:.3f}, detectable {detectable:.3f}, found {power:.1%}, covered {covered:.1%}")
    assert gap == pytest.approx(detectable, rel=0.15) and 0.72 < power < 0.9 and covered > 0.93


def test_one_seed_has_no_interval():
    assert crossed_mean(np.array([[1, 0, 1, 1]])).interval is None


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
