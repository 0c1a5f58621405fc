import pytest

from rlprm.tasks.answers import grade

OPTIONS = {"A": "Heparin", "B": "Aspirin", "C": "Vitamin B", "D": "Aspirin and heparin"}


@pytest.mark.parametrize("options", [OPTIONS, None])
class TestLetters:
    @pytest.mark.parametrize(
        "response",
        [
            "B",
            "b",
            "B) aspirin",
            r"\boxed{B}",
            r"\boxed{\text{(B)}}",
            r"\boxed{B: aspirin}",
            "The answer is (B).",
            "The best option is B.",
            "Answer: Option B",
            "The answer is B. Option A is a common trap.",
            "Answer: B. Heparin would be too slow, and C is wrong.",
            "The answer is (B). Option A might be tempting.",
            "Answer: B (option A is a common trap)",
            "Answer: **B**, because A is too slow and C does not work.",
            "With C = A / V the level is high.\nAnswer: B",
            "Answer: B\nCheck: $C = A / V$",
        ],
    )
    def test_accepts_the_gold_letter(self, response, options):
        assert grade(response, "B", options).correct
        assert not any(grade(response, other, options).correct for other in "ACD")

    @pytest.mark.parametrize(
        "answer",
        [
            "B or C",
            "B, C",
            "B/C",
            "B C",
            "B and C",
            "(B) or (C)",
            "B. aspirin C. vitamin",
            "not B",
            "B. Or maybe C",
            "B. Option C is also correct",
            "B. Aspirin. C is possible too",
            "B. It could be C",
            "B. Option C could also be right",
            "B. But C is also correct",
            "B. Aspirin C. Vitamin pills",
        ],
    )
    def test_hedging_earns_nothing(self, answer, options):
        assert not any(grade(f"Answer: {answer}", letter, options).correct for letter in "BC")


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("Answer: aspirin", "B"),
        ("Answer: Vitamin B", "C"),
        ("The drug is vitamin B.", "C"),
        ("Answer: D. Aspirin and heparin", "D"),
        ("A: Heparin", "A"),
        ("Answer: B. Heparin", None),
        ("Answer: B. Aspirin or heparin", None),
        ("Answer: aspirin or heparin", None),
    ],
)
def test_an_option_is_named_by_its_text(response, letter):
    for key, text in OPTIONS.items():
        assert grade(response, key, OPTIONS).correct == grade(response, text, OPTIONS).correct == (key == letter)


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        ("Yes", "yes"),
        ("Answer: true", "yes"),
        ("Yes, there is no doubt.", "yes"),
        ("The answer is no, because it fell.", "no"),
        ("Answer: Maybe.", "maybe"),
        ("yes or no", None),
        ("Yes/No", None),
        ("yes no", None),
        ("Yes, or not", None),
        ("No data was given", None),
    ],
)
def test_yes_and_no(response, verdict):
    for gold in ["yes", "no", "maybe"]:
        assert grade(response, gold).correct == (gold == verdict)


@pytest.mark.parametrize(
    ("answer", "gold", "correct"),
    [
        ("straight line method.", "The straight-line method", True),
        ("The auditor is Hale & Moss", "Hale and Moss", True),
        ("2031", "During 2031", True),
        ("Hale and Moss (see note 4). They signed it.", "Hale and Moss", True),
        ("Hale (or Moss)", "Hale", False),
        ("The auditor is not Hale", "Hale", False),
        ("Hale or Moss", "Hale", False),
        ("sales", "net sales", False),
        ("net sales and costs", "net sales", False),
        ("a margin of -1.5%", "a margin of 1.5%", False),
        ("vitamin", "vitamin A", False),
        ("debt and cash", ("cash", "debt"), True),
        ("2018, 2019, and 2017", ("2017", "2018", "2019"), True),
        ("$1,500,000; $2 million", ("2 million", "1.5 million"), True),
        ("$1.5 and $2 million", ("2 million", "1.5 million"), True),
        ("$1.50, $2.25", ("$2.25", "$1.50"), True),
        ("cash and equivalents, cash", ("Cash", "Cash and equivalents"), True),
        ("cash", ("cash", "debt"), False),
        ("cash, cash", ("cash", "debt"), False),
        ("cash, debt, leases", ("cash", "debt"), False),
        ("cash or debt", ("cash", "debt"), False),
        ("May 1, 2031; June 2, 2030", ("May 1, 2030", "June 2, 2031"), False),
    ],
)
def test_spans_and_sets_of_spans(answer, gold, correct):
    assert grade(f"Answer: {answer}", gold).correct == correct
