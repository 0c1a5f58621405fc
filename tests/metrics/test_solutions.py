from pytest import approx

from rlprm.metrics.solutions import evaluate_solutions
from rlprm.pipeline.prm.scoring import solutions
from rlprm.tasks.answers import first_spellings
from rlprm.types import LabelledTrace, Query, Trace


def scored(question, answer, scores, outcome=None, labels=None):
    steps = (*["Work."] * (len(scores) - 1), f"Answer: {answer}")
    unknown = (None,) * len(steps)
    return LabelledTrace(Trace(Query(question), steps), labels or unknown, unknown, outcome=outcome), scores


def measure(*rows):
    return evaluate_solutions(list(solutions(rows)))


def test_a_score_that_knows_only_difficulty_is_at_chance_within_a_question():
    easy = [scored("easy", n, [0.9], outcome=n > 0) for n in range(4)]
    hard = [scored("hard", n, [0.1], outcome=n == 0) for n in range(4)]
    found = measure(*easy, *hard)
    assert (found["auroc_pooled"], found["auroc_within_question"]) == approx((0.75, 0.5))


def test_the_worst_step_counts_and_the_baselines_read_no_score():
    found = measure(
        scored("a", "1,000", [0.6, 0.7], True),
        scored("a", "1000", [0.8, None], True),
        scored("a", "7", [0.5], False),
        scored("b", "2", [0.9], True),
        scored("b", "3", [0.99, 0.1], False),
        scored("always right", "5", [0.0], True),
    )
    assert (found["solutions"], found["mixed_questions"], found["auroc_within_question"]) == (6, 2, 1)
    within = {name: own["auroc_within_question"] for name, own in found["baselines"].items()}
    assert within == {"length": (0 + 1) / 2, "majority": (1 + 0.5) / 2}


def test_step_labels_stand_in_for_a_missing_outcome():
    rows = [scored("a", 1, [0.5, 0.5], labels=own) for own in [(True, True), (False, None), (True, None)]]
    assert [each.correct for each in solutions([*rows, scored("a", 1, [None], True)])] == [True, False]


def test_nothing_to_compare_is_undefined():
    assert measure()["auroc_pooled"] is measure(scored("a", 1, [1], True))["auroc_within_question"] is None


def test_sentences_that_give_the_same_number_are_one_vote():
    said = ["So she has 18 dollars left.", "Therefore, the total is 18.", "It is not 18.", "x + 18", "y + 18", None]
    assert first_spellings(said) == [said[0], said[0], *said[2:]]
