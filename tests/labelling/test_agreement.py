import pytest

from rlprm.labelling import Solution
from rlprm.labelling.agreement import derivation_labels
from rlprm.types import Problem, Query, Reference

QUERY = Query("By what share did sales grow?", "Sales: 2024 = 640; 2023 = 480")
GOLD = ("640 - 480 = 160", "160 / 480 = 0.33333")


def labels(*steps, gold=GOLD, sibling=None):
    problem = Problem("1", QUERY, Reference("33.33%", gold))
    others = [Solution(problem, sibling, True)] if sibling else []
    return derivation_labels([Solution(problem, steps, False), *others])[0]


@pytest.mark.parametrize(
    ("step", "right"),
    [
        ("640 - 480 = 160", True),
        ("Rise = $640 - $480 = $160.", True),
        ("Sales rose by 160.", True),
        ("(640 - 480) / 480 * 100 = 33.3%", True),
        ("(640 - 480) / 480 = 160 / 480 = 0.333333", True),
        ("(640 - 480) / 480 = 0.3", False),
        ("480 - 640 = -160", False),
        ("640 * 0.75 = 480", False),
        ("640 - 480 = 160, and 160 / 640 = 0.25", False),
        ("Sales rose by 170.", False),
        ("Sales were 640.", None),
        ("Step 1: sales in 2024 = 640", None),
        ("Rise = 1,640 - 1,480 = 160", True),
        ("Rise = $640 million - $480 million = $160 million", True),
        ("Rise = -480 - (-640) = 160", True),
    ],
)
def test_a_step_is_right_if_the_gold_derivation_reaches_its_values(step, right):
    assert labels(step, "Answer: 7").labels == (right, None if right is False else False)


def test_a_right_sibling_vouches_for_another_route():
    steps, sibling = (
        ("Compare them.", "640 / 480 = 1.333", "Answer: 133%"),
        ("Compare them.", "640 / 480 = 1.3333", "x"),
    )
    assert labels(*steps).labels == (None, False, None)
    assert labels(*steps, sibling=sibling).labels == labels(*steps, gold=(), sibling=sibling).labels == (1, 1, 0)


def test_with_nothing_to_compare_a_solution_is_kept_without_labels():
    item = labels("640 - 480 = 160", "Answer: 160", gold=())
    assert item.labels == (None, None) and item.outcome is False and "never solved" in item.about["dropped"]
