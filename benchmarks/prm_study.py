"""What a PRM gains from its training domain and from evidence: the tables of docs/results.md.

Labels, PRMs and scores are kept in the work folder, and what is there is not made again.
"""

import argparse
import json
import logging
from functools import cache
from itertools import accumulate
from pathlib import Path
from random import Random

import prm_study_sets as sets

from rlprm import Passage, Query, Trace, load_scorer, read_labels
from rlprm.files.text import BUNDLED
from rlprm.knowledge.base import load_knowledge
from rlprm.labelling.files import label_line
from rlprm.metrics.estimates import cluster_interval
from rlprm.metrics.steps import BinaryScores, counted_steps, evaluate
from rlprm.pipeline.prm.scoring import scored_by
from rlprm.runs.storage import publish, staging, write_text
from rlprm.scorers.evidence import Retriever
from rlprm.scorers.saved import Calibration
from rlprm.trainers.supervised.judge import JudgeTraining, train_judge
from rlprm.trainers.supervised.prm import ClassifierTraining, fit_prm, untrained_prm

LABELLED_STEPS = 6000
JUDGED_TRACES = 60
READING = {"calculator": True, "named_cells": True, "terms": 8}
GROUNDED = ["finance-retrieved", "maths-retrieved"]
ARMS = [*GROUNDED, "finance-none", "maths-none", "finance-shuffled", "finance-judge"]
SETS = ["planted-seen", "planted-unseen", "135M-seen", "135M-unseen", "360M-unseen", "processbench", "finqa"]
MEASURED_ON = {
    "finance-judge": [name for name in SETS if name not in ("135M-seen", "360M-unseen")],
}


class Shuffled(Retriever):
    """Knowledge for another question and step, drawn at random. The report's rows and the calculator are kept."""

    def evidence(self, query, step, earlier=()):
        own = [each for each in super().evidence(query, step) if each.id.startswith(("report:", "calculator:"))]
        first, second = Random(query.question + step).sample(self.knowledge.passages, 2)
        others = super().evidence(Query(first.text.partition("=")[0]), second.text.partition("=")[0])
        return (*others, *own)


def knowledge(domain):
    return load_knowledge(BUNDLED / "data" / domain / "knowledge.jsonl")


def reading(scorer, evidence, domain):
    passages = [] if evidence == "none" else knowledge(domain)
    scorer.retriever = (Shuffled if evidence == "shuffled" else Retriever)(passages, scorer.settings.evidence)
    return scorer


class Study:
    def __init__(self, work, data):
        self.work, self.data = work, data
        work.mkdir(parents=True, exist_ok=True)
        self.labels, self.scorer = cache(self._labels), cache(self._scorer)

    def _labels(self, name):
        if not (file := self.work / f"{name}.jsonl").exists():
            write_text(file, "".join(map(label_line, sets.make(name, self.data))))
        return read_labels(file)

    def _scorer(self, arm):
        arm = arm.replace("shuffled", "retrieved")  # the same PRM, misinformed
        if not (folder := self.work / arm).exists():
            staging(folder).mkdir(exist_ok=True)
            self._train(*arm.split("-"), staging(folder))
            publish(folder)
        return load_scorer(folder)

    def _train(self, domain, evidence, folder):
        traces = sets.training_traces(domain, LABELLED_STEPS)
        totals = accumulate(sum(label is not None for label in item.labels) for item in traces)
        traces = [item for item, total in zip(traces, totals, strict=True) if total <= LABELLED_STEPS]
        if evidence == "judge":
            settings = JudgeTraining(
                backbone="HuggingFaceTB/SmolLM2-135M-Instruct",
                evidence=READING,
                max_tokens=48,
                sft={"examples": 320, "learning_rate": 1e-3},
                grpo={"updates": 4, "prompts": 4, "learning_rate": 1e-4},
            )
            train_judge(traces, knowledge(domain), settings, folder)
            return
        # Without definitions, names are all that a PRM has to go by, so it keeps them.
        settings = ClassifierTraining(evidence=READING, rename=float(evidence == "retrieved"))
        prm = reading(untrained_prm([], settings), evidence, domain)
        fit_prm(prm, traces, settings)
        prm.save(folder)

    def scored(self, arm, name):
        """Each set is read beside the knowledge base of its own domain, whatever the PRM was trained on."""
        labels = self.labels(name)
        if arm.endswith("judge"):
            labels = Random(0).sample(labels, JUDGED_TRACES)
        if not (file := self.work / f"{arm}.{name}.json").exists():
            domain = "maths" if name == "processbench" else "finance"
            scorer = reading(self.scorer(arm), arm.partition("-")[2], domain)
            write_text(file, json.dumps([scores for _, scores in scored_by(scorer, labels)]))
        return list(zip(labels, json.loads(file.read_text()), strict=True))

    def figures(self, arm, name):
        scored = self.scored(arm, name)
        if name == "finqa":
            return by_outcome([(item, min(score or 0.0 for score in scores)) for item, scores in scored])
        figures = evaluate(scored)
        if arm in GROUNDED and name[0].isdigit():
            steps = [step for step in counted_steps(self.scored(arm, "135M-validation")) if step.score is not None]
            calibration = Calibration.fit("isotonic", [step.score for step in steps], [step.label for step in steps])
            after = evaluate([(item, [s if s is None else calibration(s) for s in scores]) for item, scores in scored])
            figures["calibrated"] = {key: after[key] for key in ("ece", "ece_interval", "brier", "f1")}
        return {key: value for key, value in figures.items() if key not in ("reliability", "by_domain", "by_generator")}

    def edited_entry(self, arm):
        """The scores of a step that follows the definition and of one that does not, before and after it is edited."""
        query = Query("What is the free cash flow per share for 2023?", sets.EDITED_TABLE)
        steps = [
            f"Free cash flow = operating cash flow - {name} = 90 - {n} = {90 - n}" for name, n in sets.EDITED_STEPS
        ]
        prm, found = reading(self.scorer(arm), "retrieved", "finance"), {}
        for when in ("before", "after"):
            found[when] = [verdict.scores[0] for verdict in prm.score([Trace(query, (step,)) for step in steps])]
            edit = (
                f"operating cash flow - {sets.EDITED_STEPS[0][0]}",
                f"operating cash flow - {sets.EDITED_STEPS[1][0]}",
            )
            edited = [Passage(each.id, each.text.replace(*edit)) for each in prm.retriever.knowledge.passages]
            prm.retriever = Retriever(edited, prm.settings.evidence)
        return found


def by_outcome(scored):
    binary = BinaryScores([(score, item.outcome) for item, score in scored])
    interval = cluster_interval(binary.resampled_auroc, [item.trace.query.context for item, _ in scored])
    return {"traces": len(scored), "right": sum(item.outcome for item, _ in scored)} | {
        "auroc": binary.auroc(),
        "auroc_interval": interval,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with finqa/ and processbench/")
    parser.add_argument("--work", type=Path, default=Path("runs/prm_study"))
    parser.add_argument("--arms", nargs="+", default=ARMS, choices=ARMS)
    parser.add_argument("--sets", nargs="+", default=SETS, choices=[*SETS, "135M-validation", "planted-validation"])
    options = parser.parse_args()
    logging.getLogger("rlprm").addHandler(logging.StreamHandler())
    study = Study(options.work, options.data)

    def report(arm, name, figures):
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
        print(json.dumps({"arm": arm, "set": name, **rounded}), flush=True)

    for arm in options.arms:
        for name in [name for name in options.sets if name in MEASURED_ON.get(arm, options.sets)]:
            report(arm, name, study.figures(arm, name))
        if arm in GROUNDED:
            report(arm, "edited entry", study.edited_entry(arm))
    if "finqa" in options.sets:
        report("step count", "finqa", by_outcome([(item, 1 / len(item.labels)) for item in study.labels("finqa")]))


if __name__ == "__main__":
    main()
