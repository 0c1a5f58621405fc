"""Sampling a run's first and last policies alike, and comparing the diversity of what they write."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import compress

import numpy as np

from rlprm.errors import UserError
from rlprm.experiments.findings import DIVERSITY, Diversity, DiversityChange
from rlprm.knowledge.retrieval import load_embedder
from rlprm.labelling import about_problem
from rlprm.metrics import diversity
from rlprm.metrics.estimates import mean_interval
from rlprm.pipeline.loading import LoadedRecipe, read_subject
from rlprm.pipeline.policies import frozen_policy, grader
from rlprm.pipeline.stages import starting_policy
from rlprm.runs.atomic import write_text
from rlprm.runs.folder import RunFolder
from rlprm.types import Group, Problem

_SAMPLES = 16
_SAME_MEANING = 0.95
_TAG_ORDER = 4

Measures = dict[str, float | None]


def measure_diversity(folder: RunFolder, prompts: int, embedder: str) -> None:
    if not (final := folder.path / "final").is_dir():
        raise UserError(f"--diversity needs a finished training run, and {folder.path} has no final/.")
    run = read_subject(str(folder.recipe), {})
    domains, meter = _domains(run, prompts), _Meter(run, embedder)
    before = meter.sample(starting_policy(run.recipe, run.data.train, run.tools), domains)
    after = meter.sample(str(final), domains)
    changes = [change for domain in domains for change in _changes(domain, before[domain], after[domain])]
    found = Diversity(prompts=prompts, samples=_SAMPLES, changes=changes, notes=meter.notes)
    write_text(folder.path / DIVERSITY, found.model_dump_json(indent=1) + "\n")


class _Meter:
    """It leaves out the measures whose optional packages are missing, and says so in `notes`."""

    def __init__(self, run: LoadedRecipe, embedder: str) -> None:
        self._run, self._grader = run, grader(run.recipe)
        self._embedder = self._tagger = None
        self.notes: list[str] = []
        try:
            self._embedder = load_embedder(embedder)
        except UserError as error:
            self.notes.append(f"Semantic diversity is left out. {error}")
        try:
            self._tagger = import_module("textblob.en")  # its lexicon comes with the package
        except ImportError:
            self.notes.append("Syntactic diversity is left out. Install rlprm[diversity].")

    def sample(self, weights: str, domains: dict[str, list[Problem]]) -> dict[str, list[Measures]]:
        policy = frozen_policy(self._run.recipe, weights, self._run.tools).at(1.0)
        vocabulary, found = len(policy.chains.prompter.tokenizer), {}
        for domain, problems in domains.items():
            seeds = [(self._run.recipe.seed, place) for place in range(len(problems))]
            found[domain] = [self._measure(group, vocabulary) for group in policy.sample(problems, _SAMPLES, seeds)]
        return found

    def _measure(self, group: Group, vocabulary: int) -> Measures:
        tokens = [list(compress(rollout.ids, rollout.policy_mask)) for rollout in group.rollouts]
        texts = ["\n".join(rollout.step_texts) or rollout.text for rollout in group.rollouts]
        measures = {"Lexical: distinct-2": diversity.distinct(tokens, 2)}
        measures["Lexical: EAD"] = diversity.expectation_adjusted(tokens, vocabulary)
        if self._tagger:
            tags = [[tag for _, tag in self._tagger.tag(text)] for text in texts]
            measures["Syntactic: distinct part-of-speech 4-grams"] = diversity.distinct(tags, _TAG_ORDER)
        if self._embedder:
            embeddings = self._embedder.encode(texts, normalize_embeddings=True, show_progress_bar=False)
            valid = np.array([self._grader.grade(group.problem, rollout).correct for rollout in group.rollouts])
            meanings = [*diversity.cluster(embeddings[valid], _SAME_MEANING), *[None] * int((~valid).sum())]
            measures["Semantic"] = diversity.semantic(embeddings)
            measures["Effective semantic: fixed"] = diversity.effective_fixed(meanings)
            measures["Effective semantic: pairs"] = diversity.effective_pairs(meanings)
        return measures


def _domains(run: LoadedRecipe, prompts: int) -> dict[str, list[Problem]]:
    """A problem's domain is its `domain` column, its generator's, or else its evaluation set."""
    domains = defaultdict(list)
    for name, problems in run.sets("eval").items():
        for problem in problems:
            domains[about_problem(problem).get("domain", name)].append(problem)
    return {domain: problems[:prompts] for domain, problems in domains.items()}


def _changes(domain: str, before: Sequence[Measures], after: Sequence[Measures]) -> Iterator[DiversityChange]:
    for name in before[0]:
        pairs = [(first[name], last[name]) for first, last in zip(before, after, strict=True)]
        if known := [pair for pair in pairs if None not in pair]:
            first, last = np.array(known).T
            interval = mean_interval(last - first)
            yield DiversityChange(
                domain=domain, measure=name, before=first.mean(), after=last.mean(), interval=interval
            )
