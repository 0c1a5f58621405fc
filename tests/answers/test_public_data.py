"""The checker on public datasets. Run with -s to see the counts that docs/results.md gives."""

import json

import pytest

from rlprm.files.records import read_records
from rlprm.tasks.answers import CheckerSettings, grade
from rlprm.tasks.readers.derivations import program_value
from rlprm.tasks.readers.formats import read_finqa

POWERS = {"": 0, "percent": -2, "thousand": 3, "million": 6, "billion": 9}


def read_lines(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def assert_graded(name, cases):
    """Each case is the expected verdict followed by the arguments of `grade`."""
    accepted = sum(expected for expected, *_ in cases)
    print(f"\n{name}: {accepted} to accept, {len(cases) - accepted} to reject")
    assert 0 < accepted < len(cases)
    assert [(expected, *arguments) for expected, *arguments in cases if grade(*arguments).correct != expected] == []


def stated(expected, answers, gold, options=None):
    return [(expected, f"Some working.\nAnswer: {answer}", gold, options) for answer in answers]


def wrong_values(value):
    """A sign flip, scale errors, and misses by 2% and by one, unless they round to the value at two decimals."""
    candidates = [-value, value * 100, value / 100, value * 1000, value * 1.02, value * 0.98, value + 1]
    return [candidate for candidate in candidates if abs(candidate - value) > 0.0051]


@pytest.mark.parametrize("gold_form", ["number", "A:", "####"])
def test_agrees_with_every_gsm8k_label(public_data, gold_form):
    cases = []
    for row in read_lines(public_data / "gsm8k/example_model_solutions.jsonl"):
        working, _, number = row["ground_truth"].rpartition("A: ")
        gold = number if gold_form == "number" else f"{working}{gold_form} {number}"
        cases += [(model["is_correct"], model["solution"], gold) for model in row.values() if isinstance(model, dict)]
    assert_graded("GSM8K", cases)


def disagreements(name, cases, **settings):
    """How many the checker accepts, and how many it rejects, against a case's label. A case ends with its question."""
    verdicts = [
        (label, grade(response, gold, settings=CheckerSettings(**settings), question=question).correct)
        for label, response, gold, question in cases
    ]
    accepted, rejected = verdicts.count((False, True)), verdicts.count((True, False))
    print(f"\n{name}: {len(cases)} answers, {accepted} accepted and {rejected} rejected against the label")
    return accepted, rejected


@pytest.mark.parametrize(
    ("file", "expected"), [("processbench/gsm8k.json", (1, 5)), ("mr_gsm8k/processbench_format.json", (17, 1))]
)
def test_solutions_to_gsm8k_by_other_models(public_data, file, expected):
    golds = {row["question"].strip(): row["answer"] for row in read_lines(public_data / "gsm8k/test.jsonl")}
    cases = [
        (row["final_answer_correct"], "\n\n".join(row["steps"]), golds[question], question)
        for row in json.loads((public_data / file).read_bytes())
        if (question := row["problem"].strip()) in golds
    ]
    assert disagreements(file, cases) == expected


def test_mr_gsm8k_solutions(public_data):
    cases = [
        (
            row["model_output_answer_correctness"] == "correct",
            "\n".join(row["model_output_steps"]),
            str(row["ground_truth_answer"]),
            row["question"],
        )
        for row in json.loads((public_data / "mr_gsm8k/wrong_solutions.json").read_bytes())
        if row["question_type"] != "POT"  # These are programs, which state no answer.
    ]
    assert disagreements("MR-GSM8K", cases) == (1, 4)


def test_bigbench_mistake_solutions(public_data):
    cases = [
        (row["answer"] == row["target"], "\n".join(row["steps"]), row["target"], row["input"])
        for task in ["logical_deduction", "multistep_arithmetic"]
        for row in read_lines(public_data / f"bigbench_mistake/{task}.jsonl")
    ]
    assert disagreements("BIG-Bench Mistake", cases) == (0, 0)


@pytest.fixture(scope="module")
def finqa(public_data):
    files = [public_data / f"finqa/{name}.json" for name in ["train", "dev", "test", "test_flat"]]
    return {row.fields["id"]: (read_finqa(row, ""), row.fields) for file in files for row in read_records(file)}


def test_finqa_typed_answers(finqa):
    cases = [
        (True, f"Answer: {typed}", problem.reference.answer, problem.query.question)
        for problem, fields in finqa.values()
        if (typed := fields.get("qa", {}).get("answer", "").strip())
    ]
    assert disagreements("FinQA, typed", cases, optional_scale=True)[1] <= 171


def test_finqa_predicted_programs(public_data, finqa):
    cases = []
    for name in ["example", "errors"]:
        for row in json.loads((public_data / f"finqa/predictions_{name}.json").read_bytes()):
            (problem, fields), tokens = finqa[row["id"]], row["predicted"]
            calls = [f"{tokens[at]}{tokens[at + 1]}, {tokens[at + 2]})" for at in range(0, len(tokens) - 4, 4)]
            if value := program_value(", ".join(calls), fields["table"]):
                executed = fields["qa"]["exe_ans"] if "qa" in fields else fields["answer"]
                label = executed == (value if value.isalpha() else float(value))
                cases.append((label, f"Answer: {value}", problem.reference.answer, problem.query.question))
    accepted, rejected = disagreements("FinQA, predicted", cases)
    assert accepted <= 24 and rejected == 0


def test_finqa_values(public_data):
    cases = []
    for split in ["train", "dev", "test"]:
        for record in json.loads((public_data / f"finqa/{split}.json").read_bytes()):
            value = record["qa"]["exe_ans"]
            if isinstance(value, str):
                cases += stated(True, [value.title()], value) + stated(False, {"yes", "no"} - {value}, value)
                continue
            if abs(value) >= 1:
                right = [f"{value:,.2f}", f"${value:,.2f}", f"({-value:,.2f})" if value < 0 else f"about {value}"]
            else:
                right = [f"{value:.3%}", f"{value:.5f}"]
                right += [f"{value:.2%}", f"{value:.1%}"] if abs(value) >= 0.01 else []
            wrong = [f"{other:,.8f}" for other in wrong_values(value)]
            wrong += [f"{value} million", f"{value:.5f}%" if abs(value) < 1 else f"{value * 100:.0%}"] if value else []
            cases += stated(True, right, str(value)) + stated(False, wrong, str(value))
    assert_graded("FinQA", cases)


@pytest.fixture(scope="module")
def tatqa_questions(public_data):
    files = [public_data / f"tatqa/tatqa_dataset_{split}.json" for split in ["dev", "test_gold"]]
    return [
        question for file in files for context in json.loads(file.read_bytes()) for question in context["questions"]
    ]


def with_scale(text, scale):
    if scale == "percent":
        return text if "%" in text else f"{text}%"
    return text if scale in text else f"{text} {scale}"


def test_tatqa_values(tatqa_questions):
    cases = []
    for question in tatqa_questions:
        if isinstance(question["answer"], list):
            continue
        value, scale = float(question["answer"]), question["scale"]
        gold = with_scale(str(question["answer"]), scale)
        right = [f"{value:,.2f} {scale}", f"{value * 10 ** POWERS[scale]:,.4f}"]
        right += [with_scale(f"({-value:,})", scale)] if value < 0 else []
        wrong = [with_scale(f"{other:,.6f}", scale) for other in wrong_values(value)]
        wrong += [f"{value} {other}" for other in ["thousand", "million", "billion"] if other != scale and value]
        cases += stated(True, right, gold) + stated(False, wrong, gold)
    assert_graded("TAT-QA numbers", cases)


def test_tatqa_spans(tatqa_questions):
    cases = []
    for question in tatqa_questions:
        if isinstance(question["answer"], list):
            gold = tuple(with_scale(span, question["scale"]) for span in question["answer"])
            cases += stated(True, [", ".join(gold), " and ".join(reversed(gold))], gold)
            cases += stated(False, [", ".join(gold[1:]), ", ".join([*gold, "987654"])], gold)
    assert_graded("TAT-QA spans", cases)


def test_medqa_options(public_data):
    cases = []
    for name in ["phrases_no_exclude_test", "dev_5options"]:
        for row in read_lines(public_data / f"medqa/{name}.jsonl"):
            for letter, text in row["options"].items():
                line = " ".join(text.split())
                # A few options are themselves letters, and a lone letter always names an option.
                answers = [f"({letter})", f"{letter}. {line}", *([] if line in row["options"] else [line])]
                cases += stated(letter == row["answer_idx"], answers, row["answer_idx"], row["options"])
    assert_graded("MedQA", cases)
