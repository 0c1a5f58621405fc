"""The labelled traces that prm_study.py trains and measures on."""

import re
from dataclasses import replace
from functools import cache
from math import ceil

from rlprm.files.records import read_records
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.labelling.files import read_labels
from rlprm.labelling.labeller import Labeller, LabelSettings
from rlprm.pipeline.loading import frozen_policy, load_recipe
from rlprm.pipeline.stages import starting_policy
from rlprm.tasks.finance import FinanceSettings, MathsSettings, generate_problems
from rlprm.tasks.readers import read_problems
from rlprm.tasks.readers.derivations import program_steps, program_value
from rlprm.types import LabelledTrace, Trace

# Each is of one split's formulas, in one split's wordings. Training has the training split of both.
SLICES = {"seen": ("train", "eval"), "unseen": ("eval", "eval"), "validation": ("validation", "validation")}
POLICIES = {"135M": (126, 140), "360M": (84, 70)}  # warm-start examples; problems, with two rollouts each
PLANTED = 300
EDITED_TABLE = "Item | 2023\nOperating cash flow | 90\nCapital spending | 30\nCommon dividends | 20\nShares | 10"
EDITED_STEPS = [("capital spending", 30), ("common dividends", 20)]


def formulas(split):
    problems = generate_problems(FinanceSettings(hold_out="formulas"), split, 60)
    return list(dict.fromkeys(problem.columns["formula"] for problem in problems))


def policy_formulas(split):
    """Seven of each split. The policies are taught them all, or they would write no right step on new ones."""
    return formulas(split)[:: 6 if split == "train" else 1]


def finance_problems(names, wording_split, size):
    return generate_problems(FinanceSettings(formulas=names, hold_out="wordings"), wording_split, size)


def training_traces(domain, count):
    if domain == "finance":
        return corrupted_traces(finance_problems(formulas("train"), "train", 4000), count, seed=0)
    return corrupted_traces(generate_problems(MathsSettings(hold_out="wordings"), "train", 4000), count, seed=0)


def make(name, data):
    source, _, part = name.partition("-")
    if source == "finqa":
        traces = finqa_programs(data / "finqa")
    elif source == "processbench":
        traces = read_labels(data / "processbench" / "gsm8k.json")
    elif source == "planted":
        formula_split, wordings = SLICES[part]
        traces = corrupted_traces(finance_problems(formulas(formula_split), wordings, PLANTED), PLANTED, seed=1)
    else:
        formula_split, wordings = SLICES[part]
        traces = rollouts(source, finance_problems(policy_formulas(formula_split), wordings, POLICIES[source][1]))
    return [replace(item, id=str(number)) for number, item in enumerate(traces, start=1)]


def rollouts(size, problems):
    """Sampled at temperature 1 from a warm-started policy, and marked by the exact checker."""
    taught = [name for split in ("train", "validation", "eval") for name in policy_formulas(split)]
    fields = {
        "model": f"HuggingFaceTB/SmolLM2-{size}-Instruct",
        "data": {"train": "finance", "finance": {"formulas": taught, "hold_out": "wordings"}},
        "warm_start": {"examples": POLICIES[size][0], "epochs": 2},
        "rewards": [{"use": "rlprm:OutcomeReward"}],
        "trainer": {"preset": None, "max_completion_length": 160},
    }
    job = load_recipe(fields, {})
    policy = frozen_policy(job.recipe, starting_policy(job), ())
    labeller = Labeller(LabelSettings(method="exact", samples=2), policy, job.grader)
    batches = range(ceil(len(problems) / labeller.settings.batch_problems))
    return [item for index in batches for item in labeller.batch(problems, index)]


def finqa_programs(folder):
    """Nothing says which step of a program is wrong, so only `outcome` is known."""
    traces = []
    for problem, steps, right in predictions(folder, "example"):
        unknown = (None,) * len(steps)
        traces.append(LabelledTrace(Trace(problem.query, steps), unknown, unknown, outcome=right))
    return traces


def predictions(folder, name):
    """Each program that can be run, as steps, and whether it comes to the gold value."""
    problems = finqa_problems(folder)
    for record in read_records(folder / f"predictions_{name}.json"):
        problem, fields = problems[record.fields["id"]]
        table, gold = fields["table"], str(fields["qa"]["exe_ans"] if "qa" in fields else fields["answer"])
        calls = re.sub(r"\( (.+?) (\S+) \)", r"(\1, \2)", " ".join(record.fields["predicted"][:-1]))
        program = re.sub(r"\) (?=\w+\()", "), ", calls)
        if (value := program_value(program, table)) and (steps := program_steps(program, table, value)):
            are_numbers = {value, gold}.isdisjoint(["yes", "no"])
            right = abs(float(value) - float(gold)) < 2e-5 if are_numbers else value == gold
            yield problem, (*steps, f"Answer: {value}"), right


@cache
def finqa_problems(folder):
    files = [folder / f"{name}.json" for name in ("train", "dev", "test", "test_flat")]
    pairs = (pair for file in files for pair in zip(read_problems(str(file)), read_records(file), strict=True))
    return {problem.id: (problem, record.fields) for problem, record in pairs}
