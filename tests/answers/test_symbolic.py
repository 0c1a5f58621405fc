import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlprm.tasks.answers import CheckerSettings, Grade, grade

CASES = [
    (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", True),
    (r"The answer is $\frac{1}{\sqrt{2}}$.", r"\frac{\sqrt{2}}{2}", True),
    ("Answer: sqrt(8)", r"2\sqrt{2}", True),
    ("Answer: x**2", "x^2", True),
    (r"\boxed{\{2, 1\}}", r"\{1, 2\}", True),
    ("Answer: x² + 1", "x^2+1", True),
    ("Answer: ½x⁻¹", r"\frac{1}{2x}", True),
    ("Answer: 1 + x^2 (after expanding the square)", "x² + 1", True),
    (r"\boxed{9^{-30}}", r"\frac{1}{3^{60}}", True),
    ("Answer: 1.4142136", r"\sqrt{2}", True),
    ("Answer: 0.5x", r"\frac{x}{2}", True),
    (r"\boxed{\frac{1}{3^{61}}}", r"\frac{1}{3^{60}}", False),
    (r"\boxed{0.0000001}", r"\frac{1}{3^{60}}", False),
    (r"\boxed{(1, \frac{x}{3^{61}})}", r"(1, \frac{x}{3^{60}})", False),
    (r"\boxed{1 + 2^{-99}}", "1 + 2^{-98}", False),
    ("Answer: x - 1", "x + 1", False),
    ("Answer: 2", r"2\pi", False),
    ("Answer: 3", "3y", False),
    ("Answer: x - 1 or x + 1", "x + 1", False),
    ("Answer: $x - 1$ or $x + 1$", "x + 1", False),
    ("Answer: x - 1} {x + 1", "x + 1", False),
    (r"\boxed{x - 1} \boxed{x + 1}", "x + 1", False),
]


@pytest.mark.parametrize(("response", "gold", "correct"), CASES)
def test_compares_expressions(response, gold, correct):
    assert grade(response, gold).correct == correct


def test_a_power_tower_times_out_off_the_main_thread_and_other_checks_go_on():
    tower = "9^{9^{9^{9^{9}}}}"
    with ThreadPoolExecutor(4) as threads:
        slow = threads.submit(grade, f"Answer: {tower}", r"\sqrt{2}", settings=CheckerSettings(deadline_seconds=0.5))
        others = [threads.submit(grade, response, gold) for response, gold, _ in CASES]
    assert slow.result() == Grade(correct=False, answer=tower, timed_out=True)
    assert [other.result().correct for other in others] == [correct for _, _, correct in CASES]
    assert grade("1 + x", "x + 1").correct


def test_the_worker_does_not_rerun_an_unguarded_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("from rlprm.tasks.answers import grade\nprint('ran')\nprint(grade('1 + x', 'x + 1').correct)")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (result.stdout, result.stderr) == ("ran\nTrue\n", "")
