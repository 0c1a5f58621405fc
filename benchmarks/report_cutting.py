"""How often all that a question needs survives cutting its report: its gold operands, or its answer's words.

    python benchmarks/report_cutting.py FILE [FILE ...]

An operand survives if its value occurs in the cut report. Constants (1 to 10 and powers of ten), earlier steps' results
and numbers that the whole report lacks are not operands here, and questions with no operand are left out.
"""

import re
import sys
from collections.abc import Callable
from statistics import mean

from rlprm.knowledge.contexts import EvidenceSettings, cut_context, figures_in, gold_operands, select_evidence
from rlprm.knowledge.retrieval import tokenize
from rlprm.tasks.readers import read_problems
from rlprm.types import Problem

BUDGETS = (600, 1000, 2000)
EVIDENCE = (EvidenceSettings(passages=3, min_relevance=0.8), EvidenceSettings(passages=3), EvidenceSettings())
SCALE = re.compile(r"(%| thousand| million| billion)$")


def keeps_operands(problem: Problem, report: str) -> bool:
    return gold_operands(problem) <= figures_in(report)


def quotes_answer(problem: Problem, report: str) -> bool:
    answer = problem.reference.answer
    spans = [answer] if isinstance(answer, str) else answer
    return all(set(tokenize(SCALE.sub("", span))) <= set(tokenize(report)) for span in spans)


def first_characters(question: str, context: str, max_chars: int) -> str:
    return context[:max_chars]


def report(label: str, problems: list[Problem], survives: Callable[[Problem, str], bool]) -> None:
    methods = {cut_context: BUDGETS, first_characters: BUDGETS, select_evidence: EVIDENCE}
    for cut, budgets in methods.items() if problems else ():
        shares = [
            mean(survives(problem, cut(problem.query.question, problem.query.context, budget)) for problem in problems)
            for budget in budgets
        ]
        print(label, len(problems), cut.__name__, *(f"{share:.1%}" for share in shares), sep="\t")


def main(files: list[str]) -> None:
    sizes = (f"{chars} characters or {each}" for chars, each in zip(BUDGETS, EVIDENCE, strict=True))
    print("file", "needed", "questions", "method", *sizes, sep="\t")
    for file in files:
        problems = read_problems(file)
        spans = [problem for problem in problems if problem.columns.get("answer_type") in ("span", "multi-span")]
        report(f"{file}\toperands", [problem for problem in problems if gold_operands(problem)], keeps_operands)
        report(f"{file}\tspans", [span for span in spans if quotes_answer(span, span.query.context)], quotes_answer)


if __name__ == "__main__":
    main(sys.argv[1:])
