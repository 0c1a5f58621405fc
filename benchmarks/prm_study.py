"""What PRMs gain from their training domain and from evidence: the tables of docs/prm_results.md.

Labels, PRMs and scores are kept in the work folder, and what is there is not made again.
"""

import json
from functools import cache
from itertools import accumulate
from random import Random

import prm_study_sets as sets

from rlprm.files.bundled import BUNDLED
from rlprm.knowledge.base import load_knowledge
from rlprm.labelling.files import label_line, read_labels
from rlprm.runs.atomic import publish, staging, write_text
from rlprm.scorers.encoder import GroundedPRM
from rlprm.scorers.evidence import Retriever
from rlprm.trainers.prm import ClassifierTraining, teach, untrained_prm

LABELLED_STEPS = 6000
ARMS = {  # training domain, and evidence
    "finance-calculator": ("finance", "calculator"),
    "finance-retrieved": ("finance", "retrieved"),
    "finance-none": ("finance", "none"),
    "finance-shuffled": ("finance", "shuffled"),
    "maths-retrieved": ("maths", "retrieved"),
    "maths-none": ("maths", "none"),
}


class Shuffled(Retriever):
    """As many entries as would be retrieved, drawn at random. The report's own rows are kept."""

    def _look_up_uncached(self, text, count):
        return Random(text).sample(self.knowledge.passages, count)


def knowledge(domain):
    return load_knowledge(BUNDLED / "data" / domain / "knowledge.jsonl")


def read_from(prm, evidence, domain):
    passages = [] if evidence == "none" else knowledge(domain)
    prm.retriever = (Shuffled if evidence == "shuffled" else Retriever)(passages, prm.settings.evidence)
    return prm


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
        domain, evidence = ARMS[arm]
        if not (folder := self.work / arm).exists():
            traces = sets.training_traces(domain, LABELLED_STEPS)
            totals = accumulate(sum(label is not None for label in item.labels) for item in traces)
            traces = [item for item, total in zip(traces, totals, strict=True) if total <= LABELLED_STEPS]
            settings = ClassifierTraining(evidence={"calculator": evidence == "calculator"})
            prm = read_from(untrained_prm([], settings), evidence, domain)
            teach(prm, traces, settings)
            prm.save(staging(folder))
            publish(folder)
        return GroundedPRM.load(folder)

    def scored(self, arm, name):
        """Each set is read beside the knowledge base of its own domain, whatever the PRM was trained on."""
        labels = self.labels(name)
        if not (file := self.work / f"{arm}.{name}.json").exists():
            scorer = read_from(self.scorer(arm), ARMS[arm][1], "maths" if name == "processbench" else "finance")
            verdicts = scorer.score([sets.counted_part(item) for item in labels])
            write_text(file, json.dumps([verdict.scores for verdict in verdicts]))
        found = zip(labels, json.loads(file.read_text()), strict=True)
        return [(item, [*scores, *[None] * (len(item.labels) - len(scores))]) for item, scores in found]
