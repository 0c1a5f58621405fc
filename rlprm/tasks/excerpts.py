"""Problems whose reports are cut down to what their questions need."""

import re
from dataclasses import replace
from decimal import Decimal

from rlprm.knowledge.evidence import EvidenceSettings, select_evidence
from rlprm.knowledge.reports import cut_report
from rlprm.knowledge.retrieval import tokenize
from rlprm.types import Problem

_CONSTANT = re.compile(r"\d|10+")


def with_excerpt(problem: Problem, evidence: EvidenceSettings | None, max_chars: int | None) -> Problem:
    """Gold steps that use a figure which the evidence lacks are dropped: they would teach a policy to invent it."""
    question, excerpt = problem.query.question, problem.query.context
    reference = problem.reference
    if evidence and excerpt:
        excerpt = select_evidence(question, excerpt, evidence)
        if not gold_operands(problem) <= figures_in(f"{excerpt} {question}"):
            reference = replace(reference, steps=(), calls=())
    if max_chars:
        excerpt = cut_report(question, excerpt, max_chars)
    return replace(problem, query=replace(problem.query, context=excerpt), reference=reference)


def gold_operands(problem: Problem) -> set[Decimal]:
    """The report's figures that the gold steps calculate with. Digits and powers of ten count as constants."""
    in_report = figures_in(problem.query.context)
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
