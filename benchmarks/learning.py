"""Compares ways of training on from the quick start's warm start, and appends a row for each run to a CSV file.

Runs that the file holds already are skipped. Other flags override the recipe, as for `rlprm train`.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import set_seed

from rlprm.config.recipe import model_options
from rlprm.config.resolve import parse_overrides, read_recipe
from rlprm.experience.schedule import Schedule
from rlprm.models.loading import load_policy
from rlprm.pipeline.loading import make_prompter
from rlprm.pipeline.stages import starting_policy
from rlprm.pipeline.train.rl import prepare
from rlprm.rewards.outcome import OutcomeReward
from rlprm.rollout.backend import Sampling, local_backend
from rlprm.rollout.chains import Chains
from rlprm.runs.folder import METRICS, RunFolder
from rlprm.trainers.rl.evaluation import predict_answers, summarise_predictions
from rlprm.trainers.supervised.warm_start import WarmStartSettings, fine_tune, make_examples

RULES = ("survivor", "process_grpo", "min_form", "clip_delta")
ARMS = {
    "prm": ["fin_grpo"],
    "outcome": ["fin_grpo", "--rewards", "[outcome]"],
    **{rule: ["fin_grpo", "--rewards.grounded_prm.credit", rule] for rule in RULES},
    "sft": ["fin_grpo"],
    "tree": ["fin_tree_grpo"],
    "tool": ["fin_tool_grpo"],
    "srl": ["fin_srl"],
    "srl_grpo": ["fin_srl_grpo"],
    "ppo": ["fin_ppo"],
}
SPLITS = {"eval": ["--data.validation", "null"], "validation": ["--data.eval", "null", "--trainer.eval_steps", "1000"]}
COLUMNS = ["split", "arm", "seed", "flags", "size", "parsable_before", "before", "after", "training_seconds"]


def reinforce(name, flags, split):
    with TemporaryDirectory() as output:
        quiet = ["--output_dir", output, "--trainer.report_to", "none"]
        subprocess.run([sys.executable, "-m", "rlprm", "train", name, *quiet, *SPLITS[split], *flags], check=True)
        return run_figures(Path(output), split)


def run_figures(folder, split):
    summary = json.loads((folder / "summary.json").read_text())
    seconds = {"training_seconds": sum(row.get("step_time", 0) for row in RunFolder(folder).read(METRICS))}
    if split == "validation":
        return {"after": summary["best"]["validation_accuracy"]}  # its only validation, at the last update
    names = {"size": "eval_size", "before": "accuracy_before", "after": "accuracy_after"}
    return (
        {column: summary[key] for column, key in names.items()}
        | seconds
        | {"parsable_before": summary["parsable_before"]}
    )


def continue_sft(name, flags, split):
    """As many updates as RL takes, on the gold solutions of the problems that RL would see."""
    job = prepare(*read_recipe(name, parse_overrides(flags)))
    recipe, args, data = job.recipe, job.args, job.data
    groups = args.generation_batch_size // args.num_generations
    schedule = Schedule(len(data.train), groups, recipe.seed)
    problems = [data.train[turn.number] for update in range(args.max_steps) for turn in schedule.deal(update)]
    model = load_policy(starting_policy(job), recipe.lora, model_options(recipe)).to(args.device)
    prompter, start = make_prompter(recipe, job.tools), time.perf_counter()
    settings = WarmStartSettings(batch_size=groups, learning_rate=recipe.warm_start.learning_rate)
    set_seed(recipe.seed)
    fine_tune(model, make_examples(prompter, recipe.steps, problems), settings, seed=recipe.seed, bf16=args.bf16)
    seconds = time.perf_counter() - start

    held_out = data.validation if split == "validation" else next(iter(data.eval.values()))
    chains = Chains(prompter, Sampling(args.max_completion_length, (prompter.end_token,)), recipe.steps, 1)
    answers = predict_answers(local_backend(model), chains, OutcomeReward(), held_out, args.per_device_eval_batch_size)
    return {"size": len(answers), "after": summarise_predictions(answers)["accuracy"], "training_seconds": seconds}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["prm", "outcome", "sft"])
    parser.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    parser.add_argument("--split", choices=SPLITS, default="eval", help="use validation for making choices")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "learning.csv")
    options, overrides = parser.parse_known_args()

    if not options.results.exists():
        options.results.write_text(",".join(COLUMNS) + "\n")
    done = list(csv.DictReader(options.results.read_text().splitlines()))
    for arm in options.arms:
        for seed in options.seeds:
            key = {"split": options.split, "arm": arm, "seed": seed, "flags": " ".join(overrides)}
            if any(key.items() <= row.items() for row in done):
                continue
            name, *flags = [*ARMS[arm], "--seed", seed, *overrides]
            figures = (continue_sft if arm == "sft" else reinforce)(name, flags, options.split)
            with options.results.open("a") as file:
                row = key | {column: round(value, 4) for column, value in figures.items()}
                csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    main()
