"""Sampling a run's first and last policies alike, and comparing the diversity of what they write."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import numpy as np

from rlprm.errors import UserError
from rlprm.experiments.diversity.findings import FILE, Change, Diversity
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

Figures = dict[str, float | None]


def measure_diversity(folder: RunFolder, prompts: int, embedder: str) -> None:
    if not (folder.path / "final").is_dir():
        raise UserError(f"--diversity needs a finished training run, and {folder.path} has no final/.")
    subject = read_subject(str(folder.recipe), {})
    domains, meter = _domains(subject, prompts), _Meter(subject, embedder)
    first = starting_policy(subject.recipe, subject.data.train, subject.tools)
    before, after = (meter.measure(weights, domains) for weights in (first, str(folder.path / "final")))
    changes = [change for domain in domains for change in _changes(domain, before[domain], after[domain])]
    found = Diversity(prompts=prompts, samples=_SAMPLES, changes=changes, notes=meter.notes)
    write_text(folder.path / FILE, found.model_dump_json(indent=1) + "\n")


class _Meter:
    def __init__(self, subject: LoadedRecipe, embedder: str) -> None:
        self._subject, self._grader = subject, grader(subject.recipe)
        self._embedder: Any = None
        self._tag: Any = None
        self.notes: list[str] = []
        try:
            self._embedder = load_embedder(embedder)
        except UserError as error:
            self.notes.append(f"Semantic diversity is left out. {error}")
        with suppress(ImportError):
            from textblob.en import tag  # English; its lexicon comes with the package

            self._tag = tag
        if self._tag is None:
            self.notes.append("Syntactic diversity is left out. Install rlprm[diversity].")

    def measure(self, weights: str, domains: dict[str, list[Problem]]) -> dict[str, list[Figures]]:
        recipe = self._subject.recipe
        policy = frozen_policy(recipe, weights, self._subject.tools).at(1.0)
        vocabulary = len(policy.chains.prompter.tokenizer)
        return {
            domain: [
                self._figures(group, vocabulary)
                for group in policy.sample(problems, _SAMPLES, [(recipe.seed, n) for n in range(len(problems))])
            ]
            for domain, problems in domains.items()
        }

    def _figures(self, group: Group, vocabulary: int) -> Figures:
        tokens = [list(compress(rollout.ids, rollout.policy_mask)) for rollout in group.rollouts]
        texts = ["\n".join(rollout.step_texts) or rollout.text for rollout in group.rollouts]
        figures = {
            "Lexical: distinct-2": diversity.distinct(tokens, 2),
            "Lexical: EAD": diversity.expectation_adjusted(tokens, vocabulary),
        }
        if self._tag:
            tags = [[tag for _, tag in self._tag(text)] for text in texts]
            figures["Syntactic: distinct part-of-speech 4-grams"] = diversity.distinct(tags, _TAG_ORDER)
        if self._embedder:
            embeddings = self._embedder.encode(texts, normalize_embeddings=True, show_progress_bar=False)
            valid = np.array([self._grader.grade(group.problem, rollout).correct for rollout in group.rollouts])
            meanings = [*diversity.cluster(embeddings[valid], _SAME_MEANING), *[None] * int((~valid).sum())]
            figures |= {
                "Semantic": diversity.semantic(embeddings),
                "Effective semantic: fixed": diversity.effective_fixed(meanings),
                "Effective semantic: pairs": diversity.effective_pairs(meanings),
            }
        return figures


def _domains(subject: LoadedRecipe, prompts: int) -> dict[str, list[Problem]]:
    """A problem's domain is its `domain` column, its generator's, or else its evaluation set."""
    domains = defaultdict(list)
    for name, problems in subject.sets("eval").items():
        for problem in problems:
            domains[about_problem(problem).get("domain", name)].append(problem)
    return {domain: problems[:prompts] for domain, problems in domains.items()}


def _changes(domain: str, before: Sequence[Figures], after: Sequence[Figures]) -> Iterator[Change]:
    for measure in before[0]:
        pairs = [(first[measure], last[measure]) for first, last in zip(before, after, strict=True)]
        if known := [pair for pair in pairs if None not in pair]:
            first, last = np.array(known).T
            interval = mean_interval(last - first)
            yield Change(domain=domain, measure=measure, before=first.mean(), after=last.mean(), interval=interval)
