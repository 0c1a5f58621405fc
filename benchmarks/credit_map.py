"""Makes the map from the recorded runs of credit.py, and checks the audit's forecast against it.

python benchmarks/credit_map.py --figure docs/credit_map.svg
python benchmarks/credit_map.py --forecast
"""

import argparse
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
from credit import ARMS, STEPS, summaries
from credit_tasks import Scorer, Task, tokenizer
from matplotlib import rcParams
from matplotlib.figure import Figure
from more_itertools import map_reduce
from scipy.stats import spearmanr
from toys import read_rows
from transformers import AutoModelForCausalLM

from rlprm.experiments.audit.forecast import forecast
from rlprm.rewards.manager import RewardManager
from rlprm.rollout.backend import Sampling, frozen_backend
from rlprm.rollout.chains import Chains
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.trees import Trees

RESULTS = Path(__file__).parent / "results" / "credit.jsonl"
AUDITED_PROBLEMS = 32
FITTED = {Task("chain", 2), Task("chain", 8), Task("chain", 16), Task("repair", 8)}
"""The tasks whose results were known when the forecast was designed. The others are held out."""


def cells():
    """For each task, a summary of each arm's runs."""
    by_task = map_reduce(read_rows(RESULTS), lambda row: Task(row["task"], row["steps"]))
    return {task: list(summaries(by_task[task])) for task in sorted(by_task, key=lambda own: (own.kind, own.steps))}


def on_the_map(found):
    return [own for own in found if own["arm"] in ("default", "structural")]


def draw(file):
    tasks = cells()
    gains = np.array([[100 * own["gain"] for own in on_the_map(found)] for found in tasks.values()])
    figure = Figure(figsize=(8.5, 0.75 * len(tasks) + 0.8), layout="constrained")
    axes = figure.subplots()
    axes.imshow(gains, cmap="RdBu", vmin=-60, vmax=60, aspect="auto")
    for row, found in enumerate(tasks.values()):
        for column, own in enumerate(on_the_map(found)):
            text = "{:+}\n({:+} to {:+})".format(*(round(100 * each) for each in (own["gain"], *own["interval"])))
            axes.text(column, row, text, ha="center", va="center", color="white" if own["gain"] > 0.3 else "black")
    errors = [own["error"] for own in on_the_map(found)]
    axes.set_xticks(
        range(len(errors)),
        ["Untried trees,\nno PRM" if e is None else f"PRM wrong on\n{e:.0%} of steps" for e in errors],
    )
    labels = [
        f"{task.kind}, {task.steps} steps\noutcome only: {fmean(own[0]['accuracy']):.0%}" for task, own in tasks.items()
    ]
    axes.set_yticks(range(len(tasks)), labels)
    axes.set_title("Toy tasks: points of accuracy above tuned outcome-only GRPO")
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "map"})
    figure.savefig(file, metadata={"Date": None})


@cache
def sampled(task, tree):
    """Groups from the policy before RL."""
    chains = Chains(Prompter(tokenizer(), None), Sampling(task.tokens + 1, (1,)), STEPS, size=8)
    backend = frozen_backend(AutoModelForCausalLM.from_pretrained(task.policy()))
    problems = task.problems("audit", AUDITED_PROBLEMS)
    return (Trees(chains, tree) if tree else chains).sample(backend, problems, [(n,) for n in range(len(problems))])


def audited(task, found):
    """The audit's forecast for an arm, averaged over the scorers that its seeds had."""

    def scored(arm, seed):
        return RewardManager(arm.rewards(Scorer(task, found["error"], seed))).score(sampled(task, arm.tree))

    arm = ARMS[found["arm"]]
    return fmean(forecast(scored(arm, seed), scored(ARMS["outcome"], seed), arm.tree) for seed in found["seeds"])


def check_forecast():
    pairs = {"fitted": [], "held out": []}
    for task, found in cells().items():
        for own in on_the_map(found):
            predicted = audited(task, own)
            pairs["fitted" if task in FITTED else "held out"].append((predicted, own["gain"]))
            print(f"{task} {own['arm']} {own['error']}: forecast {100 * predicted:+.1f}, gain {100 * own['gain']:+.1f}")
    for name, own in pairs.items():
        print(f"Rank correlation on {len(own)} {name} cells: {spearmanr(own).statistic if own else np.nan:+.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--figure", type=Path)
    parser.add_argument("--forecast", action="store_true")
    options = parser.parse_args()
    if options.figure:
        draw(options.figure)
    if options.forecast:
        check_forecast()
