import numpy as np
import pytest

from rlprm.experiments.report.document import as_text
from rlprm.experiments.report.run import run_report
from rlprm.metrics.estimates import mean_interval, paired_gain
from rlprm.runs.folder import PREDICTIONS, RunFolder


def test_answers_that_do_not_change_leave_the_gain_uncertain(tmp_path):
    """With no pair that differs, the bound is z² / (n + z²)."""
    rows = [{"set": "test", "phase": phase, "correct": n < 3} for phase in ("before", "after") for n in range(8)]
    (folder := RunFolder(tmp_path)).append(PREDICTIONS, rows)
    assert "-32.4 to +32.4" in as_text(run_report(folder))


def test_a_gain_on_every_problem_is_not_certain_either():
    gain, (low, high) = paired_gain([False] * 8, [True] * 8)
    assert gain == high == 1 and low == pytest.approx(0.351, abs=1e-3)
    assert paired_gain([True] * 8, [False] * 8) == (-1, (-1, -low))


@pytest.mark.parametrize(("size", "gained", "lost"), [(8, 0.1, 0.02), (30, 0.05, 0), (200, 0.2, 0.1)])
def test_the_paired_interval_covers_the_true_gain(size, gained, lost):
    draws = np.random.default_rng(0).choice([1, -1, 0], (400, size), p=[gained, lost, 1 - gained - lost])
    intervals = [paired_gain(draw < 0, draw > 0)[1] for draw in draws]
    assert np.mean([low <= gained - lost <= high for low, high in intervals]) >= 0.93


def test_equal_values_get_no_interval():
    assert mean_interval(np.zeros(8)) is None
