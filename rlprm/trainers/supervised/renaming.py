"""Giving a training trace's terms other names, so that a PRM must read its evidence and cannot learn names by heart."""

import re
from collections.abc import Iterable
from dataclasses import replace
from random import Random

from rlprm.knowledge.retrieval import term_of, tokenize
from rlprm.scorers.classifier import Evidence
from rlprm.scorers.evidence import MADE_FOR_THE_STEP
from rlprm.types import Passage, Trace

_WORD = re.compile(r"[^\W\d_]+")


class Renamer:
    """Permutes the words that stand in the passages' headings, in the same way in a trace and in its evidence."""

    def __init__(self, passages: Iterable[Passage], share: float, seed: int) -> None:
        headings = {term_of(passage.text).lower() for passage in passages if passage.id not in MADE_FOR_THE_STEP}
        self._words = sorted({word for heading in headings for word in _WORD.findall(heading) if tokenize(word)})
        self._share, self._rng = share, Random(seed)

    def __call__(self, trace: Trace, evidence: Evidence) -> tuple[Trace, Evidence]:
        if self._rng.random() >= self._share:
            return trace, evidence
        names = dict(zip(self._words, self._rng.sample(self._words, len(self._words)), strict=True))

        def new_word(match: re.Match[str]) -> str:
            word = names.get(match[0].lower(), match[0])
            return word[0].upper() + word[1:] if match[0][0].isupper() else word

        def renamed(text: str) -> str:
            return _WORD.sub(new_word, text)

        options = {letter: renamed(text) for letter, text in trace.query.options.items()}
        query = replace(trace.query, question=renamed(trace.query.question), options=options)
        found = [tuple(Passage(each.id, renamed(each.text)) for each in passages) for passages in evidence]
        return Trace(query, tuple(map(renamed, trace.steps))), found
