"""Backbones for a PRM at equal training time, on prm_tatqa.py's labels. It reads no test file."""

import argparse
import json
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from prm_tatqa import sampled

from rlprm.metrics.solutions import evaluate_solutions
from rlprm.models.loading import load_policy, load_tokenizer
from rlprm.pipeline.loading import load_recipe
from rlprm.pipeline.prm.scoring import scored_by, solutions
from rlprm.pipeline.stages import starting_policy
from rlprm.trainers.supervised.prm import ClassifierTraining, fit_prm, train_prm, untrained_prm

PROBLEMS, VALIDATED = 300, 60
TIMED_TRACES = 40
READING = {"balance": True, "evidence": {"report": 3, "operands": True, "calculator": True}}


def backbones(job, scratch):
    load_policy(starting_policy(job), job.recipe.lora, {}).merge_and_unload().save_pretrained(scratch)
    load_tokenizer(job.recipe.model).save_pretrained(scratch)
    return {
        "forest": {"backbone": "forest"},
        "minilm": {},
        "modernbert": {"backbone": "answerdotai/ModernBERT-base", "learning_rate": 5e-5, "batch_size": 8},
        "policy": {"backbone": scratch, "lora": {"r": 16}, "learning_rate": 5e-4, "batch_size": 4},
    }


def timed(work, *arguments):
    start = perf_counter()
    return work(*arguments), perf_counter() - start


def trained_within(seconds, traces, settings):
    """The PRM, the traces that it saw, and the seconds that it took. A short trial says how many fit in the time."""
    if settings.is_forest:
        prm, spent = timed(train_prm, traces, [], settings)
        return prm, len(traces), spent
    _, trial = timed(fit_prm, untrained_prm([], settings), traces[:TIMED_TRACES], settings)
    count = int(TIMED_TRACES * seconds / trial)
    settings = settings.model_copy(update={"epochs": ceil(count / len(traces))})
    _, spent = timed(fit_prm, prm := untrained_prm([], settings), traces[: count // settings.epochs], settings)
    return prm, count, spent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="a TAT-QA file")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--work", type=Path, default=Path("runs/prm_tatqa"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    job = load_recipe("tatqa_grpo", {"data.train": options.train, "data.eval": None})
    labels = sampled(job, job.problems("train")[:PROBLEMS], options.work)
    held = {item.trace.query.document for item in labels[-8 * VALIDATED :]}
    train, validation = ([item for item in labels if (item.trace.query.document in held) == side] for side in (0, 1))
    with TemporaryDirectory() as scratch:
        for name, fields in backbones(job, scratch).items():
            prm, count, training = trained_within(options.seconds, train, ClassifierTraining(**READING, **fields))
            scored, scoring = timed(scored_by, prm, validation)
            row = {"backbone": name, "traces": count, "training_seconds": training, "scoring_seconds": scoring}
            print(json.dumps(row | evaluate_solutions(list(solutions(scored)))), flush=True)


if __name__ == "__main__":
    main()
