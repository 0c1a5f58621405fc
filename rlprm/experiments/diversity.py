"""Sampling a run's first and last policies alike, and comparing the diversity of what they write."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from importlib import import_module
from itertools import combinations, compress
from statistics import fmean

import numpy as np
from more_itertools import sliding_window

from rlprm.errors import UserError
from rlprm.experiments.findings import DIVERSITY, Diversity, DiversityChange
from rlprm.knowledge.retrieval import load_embedder
from rlprm.labelling import about_problem
from rlprm.metrics.estimates import mean_interval
from rlprm.pipeline.loading import LoadedRecipe, frozen_policy, load_recipe
from rlprm.pipeline.stages import starting_policy
from rlprm.runs.folder import RunFolder
from rlprm.runs.storage import write_text
from rlprm.types import Group, Problem

_SAMPLES = 16
_SAME_MEANING = 0.95
_TAG_ORDER = 4

Tokens = Sequence[Hashable]
Measures = dict[str, float | None]
"""Of the outputs for one prompt. A measure is None where it is undefined."""


def measure_diversity(folder: RunFolder, prompts: int, embedder: str) -> None:
    if not (final := folder.path / "final").is_dir():
        raise UserError(f"--diversity needs a finished training run, and {folder.path} has no final/.")
    run = load_recipe(str(folder.recipe), {}, folder)
    domains, meter = _domains(run, prompts), _Meter(run, embedder)
    before = meter.sample(starting_policy(run), domains)
    after = meter.sample(str(final), domains)
    changes = [change for domain in domains for change in _changes(domain, before[domain], after[domain])]
    found = Diversity(prompts=prompts, samples=_SAMPLES, changes=changes, notes=meter.notes)
    write_text(folder.path / DIVERSITY, found.model_dump_json(indent=1) + "\n")


class _Meter:
    """It leaves out the measures whose optional packages are missing, and says so in `notes`."""

    def __init__(self, run: LoadedRecipe, embedder: str) -> None:
        self._run, self._grader = run, run.grader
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
        measures = {"Lexical: distinct-2": distinct(tokens, 2)}
        measures["Lexical: EAD"] = expectation_adjusted(tokens, vocabulary)
        if self._tagger:
            tags = [[tag for _, tag in self._tagger.tag(text)] for text in texts]
            measures["Syntactic: distinct part-of-speech 4-grams"] = distinct(tags, _TAG_ORDER)
        if self._embedder:
            embeddings = self._embedder.encode(texts, normalize_embeddings=True, show_progress_bar=False)
            valid = np.array([self._grader.grade(group.problem, rollout).correct for rollout in group.rollouts])
            meanings = [*cluster(embeddings[valid], _SAME_MEANING), *[None] * int((~valid).sum())]
            measures["Semantic"] = semantic(embeddings)
            measures["Effective semantic: fixed"] = effective_fixed(meanings)
            measures["Effective semantic: pairs"] = effective_pairs(meanings)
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


def distinct(outputs: Sequence[Tokens], n: int) -> float | None:
    grams = _grams(outputs, n)
    return len(set(grams)) / len(grams) if grams and len(outputs) > 1 else None


def expectation_adjusted(outputs: Sequence[Tokens], vocabulary: int, orders: range = range(1, 6)) -> float | None:
    """EAD (arXiv 2202.13587): distinct n-grams, over the number that as many uniform draws would have."""
    found = [grams for n in orders if (grams := _grams(outputs, n))]
    ratios = [len(set(grams)) / (vocabulary * (1 - (1 - 1 / vocabulary) ** len(grams))) for grams in found]
    return fmean(ratios) if ratios and len(outputs) > 1 else None


def semantic(embeddings: np.ndarray) -> float | None:
    """1 less the mean cosine between pairs. Rows have length 1."""
    pairs = np.triu_indices(len(embeddings), 1)
    return 1 - float((embeddings @ embeddings.T)[pairs].mean()) if len(embeddings) > 1 else None


def effective_fixed(meanings: Sequence[Hashable | None]) -> float | None:
    """Distinct valid meanings, for each output (arXiv 2504.12522). None is an output that is not valid."""
    return len(set(meanings) - {None}) / len(meanings) if len(meanings) > 1 else None


def effective_pairs(meanings: Sequence[Hashable | None]) -> float | None:
    """The share of pairs that are both valid, and different."""
    pairs = [None not in pair and pair[0] != pair[1] for pair in combinations(meanings, 2)]
    return fmean(pairs) if pairs else None


def cluster(embeddings: np.ndarray, threshold: float) -> list[int]:
    """Each row joins the first cluster whose first row has at least this cosine with it, or else starts one."""
    clusters: list[int] = []
    for place, row in enumerate(embeddings):
        near = (first for first in dict.fromkeys(clusters) if row @ embeddings[first] >= threshold)
        clusters.append(next(near, place))
    return clusters


def _grams(outputs: Sequence[Tokens], n: int) -> list[tuple[Hashable, ...]]:
    return [gram for tokens in outputs for gram in sliding_window(tokens, n)]
