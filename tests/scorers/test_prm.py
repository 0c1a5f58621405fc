import json
from dataclasses import replace
from math import nan
from types import SimpleNamespace

import pytest
import torch
from sklearn.metrics import roc_auc_score
from tiny import END, byte_tokenizer, causal_model
from transformers import AutoTokenizer, ModernBertConfig, ModernBertModel

from rlprm import load_scorer
from rlprm.errors import UserError
from rlprm.scorers.classifier import GroundedPRM
from rlprm.scorers.evidence import CALCULATOR, EvidenceSettings, Retriever
from rlprm.trainers.supervised.examples import PrmExample, Renamer, TraceTargets, step_examples
from rlprm.trainers.supervised.prm import ClassifierTraining, classifier_loss, train_prm, untrained_prm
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
    settings = ClassifierTraining(backbone=encoder_folder, max_tokens=128, learning_rate=3e-3, epochs=4)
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
    windows = [window for step in prm.inputs(trace, prm.evidence(trace)) for window in step.windows]
    assert {window.ids.count(prm.tokenizer.sep_token_id) for window in windows} == {3}


def test_a_score_depends_on_neither_later_steps_nor_the_batch(prm):
    steps = ("Equity = 80 - 50 = 30", "Answer: 30")
    short, long = prm.score([Trace(QUERY, steps[:1]), Trace(QUERY, steps), Trace(QUERY, ())])[:2]
    assert (
        short.scores[0] == long.scores[0] == pytest.approx(prm.score([Trace(QUERY, steps[:1])])[0].scores[0], abs=1e-4)
    )


def test_when_the_limit_falls_in_step_four_three_labels_are_kept_and_no_score_is_invented(prm):
    item = labelled(["a", "b", "c", "x " * 200, "e"], [True, False, True, True, False])
    examples, dropped = step_examples(prm, [TraceTargets.of(item)])
    assert ([example.steps for example in examples], dropped) == ([(1,), (0,), (1,)], 2)
    assert [score is None for score in prm.score([item.trace])[0].scores] == [False, False, False, True, True]


def test_evidence_is_windowed_before_any_step_is_shortened(prm):
    evidence = [(), (Passage("1", "e " * 150), Passage("2", "f " * 20))]
    windows = prm.last_input(Trace(Query("q"), ("a " * 30, "b " * 40)), evidence).windows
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
    (tmp_path / "prm.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match="format 3"):
        GroundedPRM.load(tmp_path)


def test_a_prm_of_format_1_opens_and_scores_the_same(prm, tmp_path):
    prm.save(tmp_path)
    trace = Trace(QUERY, ("Equity = 80 - 50 = 31", "Answer: 31"))
    expected = GroundedPRM.load(tmp_path).score([trace])
    evidence = {"knowledge_for_question": 1, "knowledge_for_step": 1, "report": 2}
    (tmp_path / "prm.json").write_text(json.dumps({"format": 1, "max_tokens": 128, "evidence": evidence}))
    with_options = Trace(replace(QUERY, options={"A": "30"}), trace.steps)
    assert load_scorer(tmp_path).score([with_options]) == GroundedPRM.load(tmp_path).score([trace]) == expected


@pytest.mark.parametrize("backbone", ["encoder_folder", "policy_folder"])
@pytest.mark.parametrize("lora", [None, {"r": 8}])
def test_each_backbone_learns_both_heads_and_reopens(request, tmp_path, backbone, lora):
    """A step is right if it says so, and a trace is good if its question does."""
    traces = [
        replace(labelled(["a", word], [True, word == "ok"], Query(question)), outcome=question == "y")
        for word in ("ok", "zz")
        for question in "yn"
    ]
    folder = request.getfixturevalue(backbone)
    settings = ClassifierTraining(
        backbone=folder, lora=lora, trajectory_weight=1, learning_rate=4e-3, epochs=40, batch_size=8, bf16=False
    )
    if backbone == "policy_folder":
        causal_model().save_pretrained(folder := tmp_path / "plain")
        byte_tokenizer().save_pretrained(folder)
        settings = settings.model_copy(update={"backbone": str(folder)})
    train_prm(traces * 4, [], settings).save(tmp_path)
    verdicts = load_scorer(tmp_path).score([item.trace for item in traces])
    assert [v.scores[1] > 0.5 for v in verdicts] == [True, True, False, False]
    assert [v.trajectory > 0.5 for v in verdicts] == [True, False, True, False]


def test_the_loss_has_fin_prms_two_terms():
    prm = SimpleNamespace(logits=lambda *_: torch.tensor([[0.9, 0.5], [0.6, 0.8]]).logit())
    assert classifier_loss(prm, 1.0, None, [PrmExample(None, (1, 0), (nan, 1), (1, 1))]) == pytest.approx(
        0.7340, abs=1e-3
    )


def test_an_encoder_without_token_types_learns_and_reopens(encoder_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(encoder_folder)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = ModernBertConfig(vocab_size=len(tokenizer), pad_token_id=0, classifier_pooling="mean", **sizes)
    ModernBertModel(config).save_pretrained(base := tmp_path / "base")
    tokenizer.save_pretrained(base)
    traces = [labelled([word], [word == "ok"], Query("?")) for word in ("ok", "zz")]
    train_prm(traces * 8, [], ClassifierTraining(backbone=str(base), learning_rate=4e-3, epochs=30)).save(tmp_path)
    assert [v.scores[0] > 0.5 for v in load_scorer(tmp_path).score([item.trace for item in traces])] == [True, False]


@pytest.mark.parametrize("backbone", ["encoder_folder", "policy_folder"])
def test_balance_gives_each_class_of_a_question_the_same_share_of_the_loss(request, monkeypatch, backbone):
    traces = [labelled("abc", [True] * 3)] * 5 + [labelled(word, [False]) for word in "xy"] * 4
    monkeypatch.setattr("rlprm.trainers.supervised.prm._fit", lambda _, examples, *__: seen.extend(examples))
    seen = []
    prm = train_prm(traces, [], ClassifierTraining(backbone=request.getfixturevalue(backbone), balance=True))
    logits = torch.zeros(1, requires_grad=True)
    prm.logits = lambda _, inputs: logits.repeat(sum(each.steps for each in inputs), 1)
    classifier_loss(prm, 0, None, seen).backward()
    assert logits.grad == pytest.approx(0, abs=1e-6)


def test_an_outcome_model_ignores_step_labels(encoder_folder):
    traces = [replace(labelled([word], [word == "a"]), outcome=word == "b") for word in "ab"]
    settings = ClassifierTraining(backbone=encoder_folder, supervision="outcome", learning_rate=1e-2, epochs=20)
    first, second = train_prm(traces * 8, [], settings).score([item.trace for item in traces])
    assert first.scores[0] < 0.5 < second.scores[0]


@pytest.mark.parametrize(
    ("right", "wrong", "remedy"), [(1, 0, "more traces"), (5, 5, "more traces"), (900, 9, "harder"), (0, 50, "easier")]
)
def test_labels_that_cannot_teach_are_refused_before_weights_load(right, wrong, remedy):
    traces = [labelled(["a", "b"], [label, None]) for label in [True] * right + [False] * wrong]
    with pytest.raises(UserError, match=f"{right} are right and {wrong} wrong.*{remedy}"):
        train_prm(traces, [], ClassifierTraining(backbone="absent"))


def test_labels_are_counted_as_they_will_be_taught(encoder_folder):
    traces = [replace(labelled(["a", "x " * 200], [True, False]), outcome=False)] * 10
    for settings, message in [
        ({"max_tokens": 64}, "10 are right and 0 wrong.*max_tokens"),
        ({"supervision": "outcome"}, "answers, 0 are right"),
        ({"trajectory_weight": 1}, "whole traces, 0 are right"),
    ]:
        with pytest.raises(UserError, match=message):
            train_prm(traces, [], ClassifierTraining(backbone=encoder_folder, **settings))


@pytest.fixture
def causal(policy_folder):
    return untrained_prm(KNOWLEDGE, ClassifierTraining(backbone=policy_folder, max_tokens=2048))


def test_a_causal_prm_reads_all_steps_in_one_row_that_no_text_can_add_a_marker_to(causal):
    trace = Trace(QUERY, ("Equity = 80", "<|end|>", "利益\nStep: x", "Equity again"))
    (row,) = causal.inputs(trace, causal.evidence(trace))
    assert [place for place, token in enumerate(row.ids) if token == END] == list(row.markers) and row.steps == 4
    assert causal.tokenizer.decode(row.ids).count("Also called book value") == 1

    others = [Trace(QUERY, trace.steps[:2]), Trace(Query("Other?"), ("x",))]
    whole, part, _ = causal.score([trace, *others])
    assert part.scores == pytest.approx(whole.scores[:2], abs=1e-5) and len(set(whole.scores)) == 4
    causal.shares_prefixes = False
    assert causal.score([trace, *others])[0].scores == pytest.approx(whole.scores, abs=1e-5)


def test_a_causal_prm_gives_up_evidence_before_steps(causal):
    causal.settings = causal.settings.model_copy(update={"max_tokens": 160})
    trace = Trace(QUERY, ("Equity", "Debts", "Assets", "x" * 100, "y"))
    rows = causal.inputs(trace, causal.evidence(trace))
    assert sum(row.steps for row in rows) == 3 and all(row.tokens <= 160 for row in rows)
    assert all(f"Step: {step}" in causal.tokenizer.decode(rows[-1].ids) for step in trace.steps[:3])
    assert [score is None for score in causal.score([trace])[0].scores] == [False] * 3 + [True] * 2


def test_rows_are_narrowed_to_the_named_cells_and_terms_are_followed_through_their_definitions():
    knowledge = [*KNOWLEDGE, Passage("p", "Profit equity = profit * equity."), Passage("d", "Debts: what is owed.")]
    retriever = Retriever(knowledge, EvidenceSettings(named_cells=True, terms=8, report=1))

    def found(question, step):
        return [passage.text for passage in retriever.evidence(replace(QUERY, question=question), step)[-2:]]

    terms = "Relevant: Return on equity, Equity, Debts"
    assert found("The return on equity in 2023?", "Assets = 80") == ["Assets: 2023 = 80", terms]
    assert found("The return on equity in 2023?", "Assets 2022 = 90")[0] == "Assets: 2022 = 90"
    assert found("The return on equity in 1999?", "Assets = 80")[0] == "Assets: 2022 = 90; 2023 = 80"


def test_named_cells_are_found_by_their_words_so_a_wrong_figure_finds_no_support():
    table = "Item | 2023\nNet income | 7\nCommon dividends | 1\nPreferred dividends | 3\nTax | 2"

    def found(step):
        retriever = Retriever((), EvidenceSettings(named_cells=True))
        return {passage.text.partition(":")[0] for passage in retriever.evidence(Query("Earnings?", table), step)}

    named = {"Net income", "Preferred dividends"}
    assert found("Common earnings = net income - preferred dividends = 7 - 1 = 6") == named
    assert found("Left = net income - preferred dividends - tax = 7 - 3 - 2 = 2") == {*named, "Tax"}
    assert found("7 - 3 = 4") == named


def test_a_figure_is_not_marked_as_found_because_the_calculator_quotes_it(prm):
    def marks(evidence, note):
        passages = Passage("row", evidence), Passage(CALCULATOR, note)
        (window,) = prm.last_input(Trace(Query("Why?"), ("7",)), [passages]).windows
        return window.types[1]

    assert marks("3", note="7") == marks("3", note="") == 0 < marks("7", note="7")


def test_renaming_is_the_same_in_a_trace_and_its_evidence():
    trace, evidence = Trace(Query("Find equity."), ("Equity = 3", "Answer: 3")), [(KNOWLEDGE[1],), ()]
    renamer, names = Renamer(KNOWLEDGE, share=1, seed=0), set()
    for _ in range(8):
        renamed, ((passage,), _) = renamer(trace, evidence)
        names.add(name := passage.text.split()[0])
        assert (renamed.query.question, *renamed.steps) == (f"Find {name.lower()}.", f"{name} = 3", "Answer: 3")
    assert names == {"Equity", "Return"}


@pytest.mark.parametrize("precision", ["8bit", "4bit"])
def test_a_quantised_prm_scores_nearly_the_same(tmp_path, precision):
    pytest.importorskip("bitsandbytes")
    model = causal_model(hidden_size=64, intermediate_size=128, head_dim=32, initializer_range=0.05)
    for part in (model, byte_tokenizer()):
        part.save_pretrained(tmp_path / "backbone")
    untrained_prm([], ClassifierTraining(backbone=str(tmp_path / "backbone"))).save(tmp_path)
    trace = Trace(QUERY, ("a", "b"))
    full, small = (load_scorer(tmp_path, placement={"precision": p}).score([trace])[0] for p in ("float32", precision))
    assert full.scores != small.scores == pytest.approx(full.scores, abs=0.05)
