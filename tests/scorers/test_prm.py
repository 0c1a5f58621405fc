import json
from dataclasses import replace

import pytest
from sklearn.metrics import roc_auc_score

from rlprm.errors import UserError
from rlprm.scorers.classifier import GroundedPRM
from rlprm.scorers.evidence import EvidenceSettings, Retriever
from rlprm.trainers.prm import PrmTraining, step_examples, train_prm
from rlprm.types import LabelledTrace, Passage, Query, Trace

KNOWLEDGE = [
    Passage("roe", "Return on equity = profit / equity. What equity earns."),
    Passage("equity", "Equity = assets - debts. Also called book value or net worth."),
]
QUERY = Query("Find the return on equity.", "Item | 2022 | 2023\nAssets | 90 | 80\nDebts | 30 | 50\nCash | 7 | 8")


def labelled(steps, labels, query=QUERY):
    return LabelledTrace(Trace(query, tuple(steps)), tuple(labels), (None,) * len(steps))


def cash_claims(numbers):
    """Right only where the report agrees, so the step alone gives nothing away."""
    return [
        labelled([f"cash {n}"], [n == shown], Query("Cash?", f"The cash {shown} was kept."))
        for n in numbers
        for shown in (n, n * 7 % 887 + 100)
    ]


@pytest.fixture(scope="module")
def prm(encoder_folder):
    settings = PrmTraining(backbone=encoder_folder, max_tokens=128, learning_rate=3e-3, epochs=4)
    return train_prm(cash_claims(range(100, 500)), KNOWLEDGE, settings)


def test_it_learns_to_check_unseen_figures_against_the_report(prm):
    unseen = cash_claims(range(600, 650))
    verdicts = prm.score([item.trace for item in unseen])
    assert roc_auc_score([item.labels[0] for item in unseen], [verdict.scores[0] for verdict in verdicts]) > 0.95


def test_evidence_is_the_named_definition_and_rows_with_their_headers():
    evidence = Retriever(KNOWLEDGE, EvidenceSettings()).evidence(QUERY, "Equity = assets - debts = 80 - 50 = 30")
    assert [passage.id for passage in evidence[:2]] == ["equity", "roe"]
    assert {passage.text for passage in evidence[2:]} == {"Assets: 2022 = 90; 2023 = 80", "Debts: 2022 = 30; 2023 = 50"}


def test_n_steps_give_n_scores_whatever_they_hold(prm):
    steps = ("ends.", "spaces   ", "利益は三です", "a [SEP] b [CLS]", ";", "\u200b")
    trace = Trace(QUERY, steps)
    (verdict,) = prm.score([trace])
    assert len(verdict.scores) == len(verdict.evidence) == 6 and all(0 <= score <= 1 for score in verdict.scores)
    assert all(
        window.ids.count(prm.tokenizer.sep_token_id) == 3 for _, windows in prm.read(trace) for window in windows
    )


def test_a_score_depends_on_neither_later_steps_nor_the_batch(prm):
    steps = ("Equity = 80 - 50 = 30", "Answer: 30")
    short, long = prm.score([Trace(QUERY, steps[:1]), Trace(QUERY, steps), Trace(QUERY, ())])[:2]
    assert (
        short.scores[0] == long.scores[0] == pytest.approx(prm.score([Trace(QUERY, steps[:1])])[0].scores[0], abs=1e-4)
    )


def test_when_the_limit_falls_in_step_four_three_labels_are_kept_and_no_score_is_invented(prm):
    item = labelled(["a", "b", "c", "x " * 200, "e"], [True, False, True, True, False])
    examples, dropped = step_examples(prm, [item])
    assert ([label for _, label in examples], dropped) == ([True, False, True], 2)
    assert [score is None for score in prm.score([item.trace])[0].scores] == [False, False, False, True, True]


def test_evidence_is_windowed_before_any_step_is_shortened(prm):
    windows = prm.builder.windows("q", ["a " * 30, "b " * 40], [Passage("1", "e " * 150), Passage("2", "f " * 20)])
    a, b, e, f = prm.tokenizer.convert_tokens_to_ids(list("abef"))
    assert all((w.ids.count(a), w.ids.count(b)) == (30, 40) and len(w.ids) <= 128 for w in windows)
    assert (sum(w.ids.count(e) for w in windows), max(w.ids.count(f) for w in windows)) == (150, 20)


def test_a_saved_prm_scores_the_same_and_can_read_another_knowledge_base(prm, tmp_path):
    trace = Trace(replace(QUERY, context=""), ("Equity = assets - debts",))
    prm.save(tmp_path)
    (expected,), (found,) = prm.score([trace]), GroundedPRM.load(tmp_path).score([trace])
    assert found.evidence == expected.evidence and found.scores == pytest.approx(expected.scores, abs=0.03)

    (tmp_path / "other.jsonl").write_text(json.dumps({"id": "new", "text": "Equity = shares * price"}))
    assert GroundedPRM.load(tmp_path, tmp_path / "other.jsonl").score([trace])[0].evidence[0][0].id == "new"
    (tmp_path / "prm.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="format 2"):
        GroundedPRM.load(tmp_path)
