import json
from math import isnan
from pathlib import Path
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesRegressor

from rlprm import load_scorer
from rlprm.labelling import with_first_error
from rlprm.labelling.files import label_line
from rlprm.scorers.features import step_features
from rlprm.scorers.forest import Trees
from rlprm.trainers.supervised.examples import TraceTargets, balance_within_questions, hold_out
from rlprm.types import Query, Trace

QUESTION = "What was the percentage change in sales from 2023 to 2024?"
TABLE = "Item | 2022 | 2023 | 2024\nSales | 400 | 500 | 640\nCosts | (30) | (45) | (52)\nMargin | 7% | 8% | 9%"
EXCERPT = "Sales (millions): 2024 = 640; 2023 = 500; 2022 = 400\nCosts: 2024 = -52; 2023 = -45; 2022 = -30"
PROSE = "Sales were $500 and $640 in 2023 and 2024, respectively."


def last(*steps, context=TABLE, question=QUESTION):
    return step_features(Trace(Query(question, context), steps))[-1]


def test_the_features_that_saved_forests_rely_on():
    assert last("(640 - 500) / 500 * 100 = 28", "Answer: 28%") == {
        **dict.fromkeys(["asks percentage", "asks change", "is the answer", "answer is a percentage"], 1),
        **dict.fromkeys(["answer is a result", "form ((x1 - x2) / x2)", "ends with /", "times 100"], 1),
        **dict.fromkeys(["operand from cell", "- in 1 rows, years falling", "/ in 1 rows, years falling"], 1),
        **dict.fromkeys(["least relevance", "most relevance", "uses the best row"], 1),
        **dict.fromkeys(["least share of a name that is asked", "mean share of a name that is asked"], 1),
        "years asked": 2,
        "words": 2,
        "numbers": 2,
        "operands": 3,
        "share of its rows that is used": 2 / 3,
    }


@pytest.mark.parametrize("context", [TABLE, EXCERPT, PROSE])
def test_an_answer_is_judged_alike_in_one_step_or_several(context):
    whole = last("(640 - 500) / 500 = 0.28", "Answer: 0.28", context=context)
    assert last("Rise = 640 - 500 = 140", "140 / 500 = 0.28", "Answer: 0.28", context=context) == whole
    assert whole["- in 1 rows, years falling"] and "asked year left out" not in whole


@pytest.mark.parametrize("context", [TABLE, EXCERPT])
@pytest.mark.parametrize(
    ("steps", "sign"),
    [
        ("641 - 500 = 141", "operand from nowhere"),
        ("640 - 400 = 240", "year outside those asked"),
        ("640 / 2 = 320", "asked year left out"),
        ("-52 - -45 = -7", "share of asked names left out"),
        ("52 - 45 = 7", "operand has the other sign"),
        ("2024 - 2023 = 1", "operand is a year"),
        ("500 - 640 = -140", "- in 1 rows, years rising"),
        ("640 - 500 = 150", "false equation"),
        ("(640 + 500) / 3 = 380", "form miscounted mean"),
        ("640 - 500 = 140|Answer: 104", "answer from nowhere"),
        ("640 - 500 = 140|The answer is 500.", "answer from cell"),
        ("640 - 500 = 140\nAnswer: 500", "answer from cell"),
        ("640 - 500 = 140|Answer: -140", "answer is minus a result"),
        ("640 - 500 = 140|Answer: 140|Or not.", "follows the answer"),
    ],
)
def test_each_mistake_leaves_its_sign(context, steps, sign):
    assert sign in last(*steps.split("|"), context=context)
    assert sign not in last("640 - 500 = 140", "Answer: 140", context=context)


NUMBERS = st.sampled_from(["0", "2", "100", "640", "-52", "1,000", "8%", "9" * 45, "1/3", "1e99"])
EXPRESSIONS = st.recursive(
    NUMBERS,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["{} + {}", "({} - {})", "{} / {}", "{} * {}", "{}^{}", "-({})", "max({}, {})", "{} < {}", "abs()"]
        ),
        inner,
        inner,
    ),
    max_leaves=5,
)
STEPS = st.builds("{} = {}".format, EXPRESSIONS, NUMBERS) | EXPRESSIONS.map("Answer: {}".format) | st.text(max_size=9)


@given(st.lists(STEPS, max_size=4))
def test_any_text_has_features_and_later_steps_change_none(steps):
    found = step_features(Trace(Query(QUESTION, TABLE), tuple(steps)))
    assert len(found) == len(steps) and found[:-1] == step_features(Trace(Query(QUESTION, TABLE), tuple(steps[:-1])))


def test_a_percent_factor_is_no_earlier_result():
    assert last("600 - 500 = 100", "100 / 500 * 100 = 20")["form ((x1 - x2) / x2)"]


@pytest.mark.parametrize("context", ["Sales were $640. Note: FY = fiscal year", "640.5% notes: 2024 = 7; 2023 = 640"])
def test_no_figure_is_lost_where_prose_looks_like_a_row(context):
    assert "operand from nowhere" not in last(f"640 + {640.5 if '%' in context else 640} = 9", context=context)


def test_a_result_that_is_reused_at_every_step_stays_small():
    steps = ["640 + 500 = 1140", *(f"{1140 * 2**n} + {1140 * 2**n} = {2280 * 2**n}" for n in range(60))]
    assert max(own.get("operands", 0) for own in step_features(Trace(Query(QUESTION, TABLE), tuple(steps)))) == 32


def test_the_arrays_predict_what_scikit_learn_does():
    table = np.random.default_rng(0).integers(4, size=(200, 5)).astype(np.float32)
    forest = ExtraTreesRegressor(7, min_samples_leaf=3, random_state=0).fit(table[:150], table[:150].sum(1) % 2)
    assert Trees.of(forest).predict(table) == pytest.approx(forest.predict(table))


def solutions(seed):
    """A right one, and three that only the table shows to be wrong."""
    rng = Random(seed)
    (asked, other), (a, b, c, d) = rng.sample(["sales", "costs", "debt", "cash"], 2), rng.sample(range(110, 999), 4)
    rows = rng.sample([f"{asked} | {a} | {b}", f"{other} | {c} | {d}"], 2)
    query = Query(f"What was the change in {asked}?", "\n".join(["Item | 2024 | 2023", *rows]))
    for number, (x, y) in enumerate([(a, b), (b, a), (c, d), (a + 1000, b)]):
        trace = Trace(query, (f"{x} - {y} = {x - y}", f"Answer: {x - y}"))
        yield with_first_error(trace, 0 if number else None, outcome=not number, id=f"{seed}-{number}")


def test_a_forest_learns_from_the_table_and_not_without_it(rlprm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, seeds in {"train": range(40), "test": range(40, 70)}.items():
        Path(name).write_text("".join(label_line(item) for seed in seeds for item in solutions(seed)))
    found = {}
    for name, flags in {"prm": [], "blind": ["--evidence.report", 0]}.items():
        rlprm("prm", "train", "train", "--out", name, "--backbone", "forest", *flags)
        found[name] = json.loads(rlprm("prm", "eval", "test", "--prm", name, "--json").out)["best_of_n"]
    assert found["prm"] == 1 and found["blind"] < 0.6

    printed = rlprm("prm", "eval", "test", "--prm", "prm", "--calibrate-on", "train").out
    assert "  PRM       1.000" in printed and load_scorer("prm").calibration.temperature < 1
    trace = Trace(Query(QUESTION, EXCERPT), ("641 - 500 = 141",))
    verdict, empty = load_scorer("prm").score([trace, Trace(trace.query, ())])
    assert verdict.evidence[0][0].text == "Operands: 641 has no source. 500 is Sales (millions), 2023."
    assert empty.scores == () and load_scorer("prm").score([]) == []

    Path("notes.md").write_text("Sales are turnover.")
    for flags, message in [("--knowledge notes.md", "no knowledge base"), ("--lora.r 4", "takes no `lora`")]:
        assert message in rlprm(*f"prm train train --out new --backbone forest {flags}".split(), status=2).err


def test_each_question_weighs_its_right_and_wrong_steps_equally_and_shared_ones_once():
    right, *wrong = solutions(0)
    items = [TraceTargets.of(each) for each in [right, right, right, *wrong, next(solutions(1))]]
    balance_within_questions(items)
    known = [pair for item in items[:-1] for pair in zip(item.steps, item.weights, strict=True) if not isnan(pair[0])]
    assert sorted(known) == pytest.approx(np.array([(0, 5 / 6)] * 3 + [(1, 5 / 4)] * 2))
    assert items[-1].weights == [1, 1]


def test_no_held_out_question_is_trained_on():
    trained, held = hold_out([item for seed in range(40) for item in solutions(seed)])
    assert len(held) == 8 and {item.trace.query for item in held}.isdisjoint(item.trace.query for item in trained)
