"""A forest PRM on solutions that other models wrote: FinQA's example programs, and ProcessBench's GSM8K part."""

import argparse
import json
from itertools import pairwise
from pathlib import Path
from random import Random
from zlib import crc32

import prm_study_sets as sets
from prm_study import by_outcome

from rlprm import Trace, read_labels, read_problems
from rlprm.labelling import Solution, with_first_error
from rlprm.labelling.agreement import derivation_labels
from rlprm.labelling.corruptions import corrupted_traces
from rlprm.metrics.steps import evaluate
from rlprm.pipeline.prm.scoring import scored_by
from rlprm.trainers.supervised.prm import ClassifierTraining, train_prm

FOLDS, PLANTED = 5, 4000
UNBALANCED = ClassifierTraining(backbone="forest", balance=False)  # a question has one solution, or very few


def finqa(folder):
    """Folds by filing. Each learns from the other folds' gold programs and predicted ones."""
    gold = [
        Solution(problem, (*steps, f"Answer: {steps[-1].rpartition('= ')[2]}"), True)  # written as predictions are
        for problem, _ in sets.finqa_problems(folder).values()
        if (steps := problem.reference.steps)
    ]
    errors, measured = ([Solution(*each) for each in sets.predictions(folder, name)] for name in ("errors", "example"))
    scored = []
    for fold in range(FOLDS):
        prm = train_prm(derivation_labels([s for s in gold + errors + measured if _fold(s) != fold]), [], UNBALANCED)
        held = [each for each in measured if _fold(each) == fold]
        scored += zip(held, (min(verdict.scores) for verdict in prm.score([s.trace for s in held])), strict=True)

    def figures(pairs):
        return by_outcome([(each.labelled([None] * len(each.steps)), score) for each, score in pairs])

    return figures(scored) | {
        "unseen_in_development": figures([pair for pair in scored if _filing(pair[0]) % 2]),
        "length": figures([(each, -len("".join(each.steps))) for each in measured]),
    }


def _filing(solution):
    return crc32(solution.problem.id.rpartition("/")[0].encode())


def _fold(solution):
    return _filing(solution) // 2 % FOLDS


def processbench(data):
    rng, labels = Random(0), read_labels(data / "processbench" / "gsm8k.json")
    planted = corrupted_traces(read_problems(str(data / "gsm8k" / "train.jsonl"))[:PLANTED], PLANTED, seed=0)
    prm = train_prm([_in_paragraphs(item, rng) for item in planted], [], UNBALANCED)
    shorter = [(item, [1 / (1 + len(step)) for step in item.trace.steps]) for item in labels]
    return _step_auroc(scored_by(prm, labels)) | {"length": _step_auroc(shorter)}


def _step_auroc(scored):
    figures = evaluate(scored)
    return {key: figures[key] for key in ("auroc", "auroc_interval")}


def _in_paragraphs(item, rng):
    """GSM8K has one calculation a step, and chat models write several."""
    steps, rate = item.trace.steps, rng.random()
    cuts = [0, *(place for place in range(1, len(steps)) if rng.random() < rate), len(steps)]
    error = None if item.first_error is None else sum(cut <= item.first_error for cut in cuts) - 1
    return with_first_error(Trace(item.trace.query, tuple(" ".join(steps[a:b]) for a, b in pairwise(cuts))), error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with finqa/, gsm8k/ and processbench/")
    data = parser.parse_args().data
    print(json.dumps({"set": "finqa", **finqa(data / "finqa")}), flush=True)
    print(json.dumps({"set": "processbench", **processbench(data)}))
