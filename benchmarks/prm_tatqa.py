"""A forest PRM on TAT-QA, from nothing: warm-start `tatqa_grpo`'s policy, label its samples, train, and measure.

The PRM learns from the training file alone. Samples are kept in the work folder, and an interrupted run goes on.
"""

import argparse
import json
from hashlib import sha256
from pathlib import Path

from more_itertools import map_reduce

from rlprm import read_labels
from rlprm.labelling.labeller import LabelSettings
from rlprm.metrics.estimates import mean_interval
from rlprm.metrics.solutions import best_is_right, evaluate_solutions
from rlprm.metrics.steps import question_key
from rlprm.pipeline.labelling import Labelling
from rlprm.pipeline.loading import load_recipe
from rlprm.pipeline.prm.scoring import describe_solutions, scored_by, solutions
from rlprm.pipeline.stages import starting_policy
from rlprm.trainers.supervised.prm import ClassifierTraining, train_prm


def sampled(job, problems, work):
    """Eight labelled rollouts for each problem, at the temperature of RL."""
    settings = LabelSettings(method="derivation", problems=len(problems), samples=8, temperature=1.3)
    policy = starting_policy(job)
    file = work / f"{sha256(repr((policy, problems[0])).encode()).hexdigest()[:12]}.jsonl"
    Labelling(job.recipe, policy, problems, settings, []).write(file)
    return read_labels(file)[: len(problems) * settings.samples]


def gain_over_majority(found):
    by_question = map_reduce(found, lambda each: each.question).values()
    return [best_is_right(own, "score") - best_is_right(own, "majority") for own in by_question]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", required=True, help="a TAT-QA file")
    parser.add_argument("--test", required=True, help="another, of other tables")
    parser.add_argument("--problems", type=int, default=300, help="of the training file, to label")
    parser.add_argument("--seed", type=int, default=0, help="of the warm start")
    parser.add_argument("--work", type=Path, default=Path("runs/prm_tatqa"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    job = load_recipe("tatqa_grpo", {"data.train": options.train, "data.eval": options.test, "seed": options.seed})
    train = sampled(job, job.problems("train")[: options.problems], options.work)
    test = sampled(job, job.problems("eval"), options.work)
    grounded, blind = (
        list(solutions(scored_by(train_prm(train, [], ClassifierTraining(backbone="forest", evidence=evidence)), test)))
        for evidence in ({}, {"report": 0})
    )
    figures, without = evaluate_solutions(grounded), evaluate_solutions(blind)
    answered = len({each.question for each in grounded}) / len(set(map(question_key, test)))  # the rest were cut off
    figures |= {
        "auroc_without_evidence": without["auroc_within_question"],
        "auroc_without_evidence_interval": without["auroc_within_question_interval"],
        "best_of_8_without_evidence": answered * without["best_of_n"],
        "best_of_8": answered * figures["best_of_n"],
        "majority": answered * figures["baselines"]["majority"]["best_of_n"],
        "gain_over_majority_interval": mean_interval(gain_over_majority(grounded)),
    }
    if options.json:
        print(json.dumps(figures))
    else:
        print(*describe_solutions(figures), "Without evidence:", *describe_solutions(without), sep="\n")


if __name__ == "__main__":
    main()
