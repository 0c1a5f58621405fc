"""Does each published method do its job? It runs rlprm's own code on toy models that have what the method assumes.

    python benchmarks/methods.py
    python benchmarks/methods.py --methods sprm --trial '{"rate": 0.01}'

Each row has a baseline, a result, and the 95% interval of their difference, paired by seed. Settings were chosen by
trials, which use other seeds. methods_world.py describes the task.
"""

import argparse
import json
import logging
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean

os.environ["TQDM_DISABLE"] = "1"

with redirect_stdout(sys.stderr):  # transformers prints a notice as it is imported
    import torch
    from methods_policies import ranker, rlag, tool_credit
    from methods_scorers import agent, judge, med_prm, sprm
    from more_itertools import map_reduce
    from scipy.stats import ttest_rel
    from toys import recorded

METHODS = {each.__name__: each for each in (judge, ranker, sprm, tool_credit, agent, rlag, med_prm)}
TRIAL_SEEDS = 100
ROWS = {
    "judge": "AUROC, untrained against trained",
    "ranker": "pairs right in both orders, a coin against the ranker",
    "ranker_votes": "the same, one sampled vote against five",
    "ranker_rl": "accuracy, before and after RL on its rewards alone",
    "sprm": "accuracy, voting against best of 8",
    "sprm_published": "the same, with no warm-up for the head",
    "toolpo": "accuracy, outcomes alone against credit for calls too",
    "agent": "accuracy, best of 8 against the agent's beam",
    "agent_tokens": "the policy's tokens for a question, in the same two",
    "agent_retrievals": "retrievals for a question, always against when it helps",
    "agent_choosing": "accuracy, in the same two",
    "rlag": "closed-book accuracy, before and after",
    "rlag_against_sft": "the same, SFT on the passages against RLAG",
    "med_prm": "AUROC, without documents against with them",
    "med_prm_rl": "accuracy, before and after RL with that PRM",
}


def measure(run):
    with redirect_stdout(sys.stderr):
        found = METHODS[run["method"]](run["seed"], run["split"], **run["settings"])
    return run | {"rows": {name: [round(value, 2) for value in pair] for name, pair in found.items()}}


def summary(name, pairs):
    baselines, results = zip(*pairs, strict=True)
    low, high = ttest_rel(results, baselines).confidence_interval() if results != baselines else (0.0, 0.0)
    figures = {"baseline": fmean(baselines), "result": fmean(results), "low": low, "high": high}
    return {"method": name} | {key: round(float(value), 2) for key, value in figures.items()} | {"seeds": len(pairs)}


def describe(row):
    change = "{:+6.1f} ({low:+.1f} to {high:+.1f})".format(row["result"] - row["baseline"], **row)
    return f"{row['method']:17}{row['baseline']:6.1f}{row['result']:7.1f} {change:25} {ROWS[row['method']]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=5, choices=range(2, TRIAL_SEEDS), metavar="COUNT")
    parser.add_argument("--trial", type=json.loads, help="keywords of the method's function, to try on validation data")
    parser.add_argument("--results", type=Path, help="a JSON Lines file that records runs, and lets them resume")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)

    split, first = ("test", 0) if options.trial is None else ("validation", TRIAL_SEEDS)
    # By seed first, so that the workers begin by training different toy models.
    runs = [
        {"method": method, "seed": seed, "split": split, "settings": options.trial or {}}
        for seed in range(first, first + options.seeds)
        for method in options.methods
    ]
    rows = (row for run in recorded(measure, runs, options.results, options.workers) for row in run["rows"].items())
    for name, pairs in map_reduce(rows, lambda row: row[0], lambda row: row[1]).items():
        print(json.dumps(summary(name, pairs)) if options.json else describe(summary(name, pairs)))


if __name__ == "__main__":
    main()
