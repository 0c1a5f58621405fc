"""Finding the passages that bear on a step."""

import re
from collections.abc import Sequence
from functools import lru_cache
from operator import not_
from typing import Literal

from pydantic import Field

from rlprm.knowledge.contexts import split_context
from rlprm.knowledge.retrieval import DenseIndex, Glossary, HybridIndex, Index, tokenize, words_of
from rlprm.scorers.operands import trace_operands
from rlprm.settings import DEFAULT_EMBEDDER, Settings
from rlprm.tools.calculator import check_equations
from rlprm.types import Passage, Query, Trace

CALCULATOR, OPERANDS, TERMS = MADE_FOR_THE_STEP = "calculator:step", "operands:step", "terms:question"
CHECKS = CALCULATOR, OPERANDS
_YEAR = re.compile(r"\b(?:19|20)\d\d\b")
_RIGHT_SIDES = re.compile(r"=.*?(?:(?<=[\d%])(?= +[^\W\d]{2}[^=]*$)|(?=[,.;] |$))", re.MULTILINE)
"""From "=" to the end of its clause, or to prose that follows the last result."""
_PERCENT_FACTOR = re.compile(r"\* ?100\b")
_CANDIDATES = 20


class EvidenceSettings(Settings):
    """How many passages are retrieved for each step, and how."""

    knowledge_for_question: int = Field(default=1, ge=0)
    knowledge_for_step: int = Field(default=1, ge=0)
    report: int = Field(default=2, ge=0)
    terms: int = Field(default=0, ge=0)
    """Add a passage that lists up to this many of the terms that the question leads to, through their definitions."""
    named_cells: bool = False
    """Find a table's rows by the step's words and not its figures, and show them in the years that it is about."""
    calculator: bool = False
    """Add a passage that says whether each equation in the step holds."""
    # Left out when false, since cached PRMs and labels are known by a digest of these settings.
    operands: bool = Field(default=False, exclude_if=not_)
    """Add a passage that says which cell or earlier step each of the step's figures came from, if any."""
    retrieval: Literal["bm25", "dense", "hybrid"] = "bm25"
    embedder: str = DEFAULT_EMBEDDER
    """For dense and hybrid retrieval from the knowledge base."""


class Retriever:
    def __init__(self, knowledge: Sequence[Passage], settings: EvidenceSettings) -> None:
        self.knowledge = _index(knowledge, settings)
        self._settings, self._glossary = settings, Glossary(knowledge if settings.terms else ())
        self._look_up = lru_cache(maxsize=4096)(self._look_up_uncached)

    def evidence(self, query: Query, step: str, earlier: Sequence[str] = ()) -> tuple[Passage, ...]:
        """Knowledge about the step and about the question, then the parts of the report that the step draws on."""
        report, count = _report_index(query.context), self._settings.report
        rows = _named_cells(report, query, step, count) if self._settings.named_cells else report.search(step, count)
        passages = [
            *self._about_step(query, step, rows),
            *self._look_up(query.question, query, self._settings.knowledge_for_question),
            *rows,
        ]
        if terms := self._glossary.reached_from(query.question, self._settings.terms):
            passages.append(Passage(TERMS, f"Relevant: {', '.join(terms)}"))
        if self._settings.operands and (said := " ".join(trace_operands(query, step, earlier))):
            passages.append(Passage(OPERANDS, f"Operands: {said}"))
        if self._settings.calculator and (said := " ".join(check_equations(step))):
            passages.append(Passage(CALCULATOR, f"Calculator: {said}"))
        return tuple(dict.fromkeys(passages))

    def for_steps(self, trace: Trace) -> list[tuple[Passage, ...]]:
        return [self.evidence(trace.query, step, trace.steps[:n]) for n, step in enumerate(trace.steps)]

    def closed_book(self) -> "Retriever":
        """One without the knowledge base. It keeps the problem's own report, and the calculator."""
        return Retriever((), self._settings)

    def _about_step(self, query: Query, step: str, rows: Sequence[Passage]) -> list[Passage]:
        """Bare figures mean what the rows that hold them are called. Failing that, the question stands in."""
        claim, count = _claim(step), self._settings.knowledge_for_step
        if not _words(claim):
            names = [word for row in rows for word in _heading(row.text)]
            claim = " ".join([claim, *(names or _words(query.question))])
        return self._look_up(claim, query, count) or self._look_up(query.question, query, count)

    def _look_up_uncached(self, text: str, query: Query, count: int) -> list[Passage]:
        """An entry whose heading the text names comes first. BM25 alone answers "equity" with "return on equity".

        Among its like, so does one from a document that the question names. A name counts for more than a year.
        """
        if not count:
            return []
        words, asked = set(tokenize(text)), set(tokenize(query.question))

        def rank(passage: Passage) -> tuple[int, int, int]:
            heading, source = _heading(passage.text), tokenize(" ".join(words_of(passage.document)))
            named = asked.intersection(source)
            return len(heading) if words.issuperset(heading) else 0, sum(map(str.isalpha, named)), len(named)

        return sorted(self.knowledge.search(text, count + _CANDIDATES, query.document), key=rank, reverse=True)[:count]


def _index(knowledge: Sequence[Passage], settings: EvidenceSettings) -> Index | DenseIndex | HybridIndex:
    if settings.retrieval == "bm25" or not knowledge:
        return Index(knowledge)
    dense = DenseIndex(knowledge, settings.embedder)
    return dense if settings.retrieval == "dense" else HybridIndex(Index(knowledge), dense)


def _named_cells(report: Index, query: Query, step: str, count: int) -> list[Passage]:
    """Every row that the step names, and others up to `count`. A search by figures would support a wrong one.

    A step that names no row claims nothing of one, and gets the rows that hold its figures.
    """
    words = " ".join(_words(step))
    found = report.search(words, count + _CANDIDATES) if count else []
    named = [row for row in found if f" {' '.join(_heading(row.text))} " in f" {words} "]
    if not named:
        return report.search(step, count)
    rows = list(dict.fromkeys([*named, *found]))[: max(count, len(named))]
    return [_in_years(row, _YEAR.findall(step) or _YEAR.findall(query.question), step) for row in rows]


def _in_years(row: Passage, years: Sequence[str], step: str) -> Passage:
    """From "Sales: 2022 = 7; 2023 = 8" to "Sales: 2023 = 8".

    A row stays whole if it has none of the years, or if the step compares its cells.
    """
    label, _, rest = row.text.partition(": ")
    dated = [(cell, _YEAR.findall(cell.rpartition(" = ")[0])) for cell in rest.split("; ")]
    figures = {token for cell, _ in dated for token in tokenize(cell.rpartition(" = ")[2]) if token[0].isdigit()}
    if len(figures.intersection(tokenize(step))) > 1 or not any(year in years for _, own in dated for year in own):
        return row
    return Passage(row.id, f"{label}: {'; '.join(cell for cell, own in dated if not own or set(own) & set(years))}")


def _claim(step: str) -> str:
    """The step without its results, and without the words of its formulas, which would find support for wrong ones."""

    def operands(sides: re.Match[str]) -> str:
        *worked, _ = sides[0].split("=")
        return " ".join(["", *(token for token in tokenize(" ".join(worked)) if token[0].isdigit()), ""])

    return _RIGHT_SIDES.sub(operands, _PERCENT_FACTOR.sub("", step))


def _words(text: str) -> list[str]:
    return [token for token in tokenize(text) if not token[0].isdigit()]


@lru_cache(maxsize=4096)
def _heading(text: str) -> list[str]:
    return tokenize(re.split("[=:]", text, maxsplit=1)[0])


@lru_cache(maxsize=256)
def _report_index(context: str) -> Index:
    return Index(split_context(context))
