"""Problems whose reports are cut down to what their questions need."""

import re
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache

from rlprm.knowledge.contexts import EvidenceSettings, cut_context, select_evidence
from rlprm.knowledge.retrieval import tokenize
from rlprm.types import Problem

FILE_CHARS = 1500
"""What is kept of a report in a file, unless the user says otherwise."""

_CONSTANT = re.compile(r"\d|10+")


def with_excerpts(
    problems: Sequence[Problem], evidence: EvidenceSettings | None, max_chars: int | None
) -> list[Problem]:
    """The questions on one report are taken together, so that it is indexed once."""
    order = sorted(range(len(problems)), key=lambda index: hash(problems[index].query.context))
    cut = {index: with_excerpt(problems[index], evidence, max_chars) for index in order}
    return [cut[index] for index in range(len(problems))]


def with_excerpt(problem: Problem, evidence: EvidenceSettings | None, max_chars: int | None) -> Problem:
    """Gold steps that use a figure which the evidence lacks are dropped: they would teach a policy to invent it."""
    question, excerpt = problem.query.question, problem.query.context
    reference = problem.reference
    if evidence and excerpt:
        excerpt = select_evidence(question, excerpt, evidence)
        if not gold_operands(problem) <= figures_in(f"{excerpt} {question}"):
            reference = replace(reference, steps=(), calls=())
    elif problem.file and max_chars is None:
        max_chars = FILE_CHARS
    if max_chars is not None:
        excerpt = cut_context(question, excerpt, max_chars)
    return replace(problem, query=replace(problem.query, context=excerpt), reference=reference)


def gold_operands(problem: Problem) -> set[Decimal]:
    """The report's figures that the gold steps calculate with. Digits and powers of ten count as constants."""
    in_report = _figures_in_report(problem.query.context)
    operands: set[Decimal] = set()
    results: set[Decimal] = set()
    for step in problem.reference.steps:
        operation, _, result = step.rpartition("=")
        operands |= {number for number in figures_in(operation) - results if not _CONSTANT.fullmatch(str(number))}
        results |= figures_in(result)
    # Steps write a report's "8%" as 0.08.
    return {number if number in in_report or number >= 1 else number * 100 for number in operands} & in_report


def figures_in(text: str) -> set[Decimal]:
    """Without their signs."""
    return {Decimal(token) for token in tokenize(text) if token[0].isdecimal()}


_figures_in_report = lru_cache(maxsize=1)(figures_in)
