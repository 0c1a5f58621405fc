"""How often all that a question needs survives cutting its report: its gold operands, or its answer's spans.

    python benchmarks/report_cutting.py FILE [FILE ...]

An operand survives if its value occurs in the cut report. Constants (1 to 10 and powers of ten), earlier steps' results
and numbers that the whole report lacks are not operands here, and questions with no operand are left out.
"""

import re
import sys
from collections.abc import Callable
from decimal import Decimal
from statistics import mean

from rlprm.knowledge.reports import cut_report
from rlprm.knowledge.retrieval import tokenize
from rlprm.tasks.readers import read_problems
from rlprm.types import Problem

BUDGETS = (600, 1000, 2000)
CONSTANT = re.compile(r"\d|10+")
SCALE = re.compile(r"(%| thousand| million| billion)$")


def numbers_in(text: str) -> set[Decimal]:
    return {Decimal(token) for token in tokenize(text) if token[0].isdecimal()}


def gold_operands(problem: Problem) -> set[Decimal]:
    in_report = numbers_in(problem.query.context)
    operands: set[Decimal] = set()
    results: set[Decimal] = set()
    for step in problem.reference.steps:
        operation, _, result = step.partition(" = ")
        operands |= {number for number in numbers_in(operation) - results if not CONSTANT.fullmatch(str(number))}
        results |= numbers_in(result)
    # Steps write a report's "8%" as 0.08.
    return {number if number in in_report or number >= 1 else number * 100 for number in operands} & in_report


def keeps_operands(problem: Problem, report: str) -> bool:
    return gold_operands(problem) <= numbers_in(report)


def quotes_answer(problem: Problem, report: str) -> bool:
    answer = problem.reference.answer
    return all(SCALE.sub("", span) in report for span in ([answer] if isinstance(answer, str) else answer))


def first_characters(question: str, context: str, max_chars: int) -> str:
    return context[:max_chars]


def report(label: str, problems: list[Problem], survives: Callable[[Problem, str], bool]) -> None:
    for cut in (cut_report, first_characters) if problems else ():
        shares = [
            mean(survives(problem, cut(problem.query.question, problem.query.context, budget)) for problem in problems)
            for budget in BUDGETS
        ]
        print(label, len(problems), cut.__name__, *(f"{share:.1%}" for share in shares), sep="\t")


def main(files: list[str]) -> None:
    print("file", "needed", "questions", "method", *BUDGETS, sep="\t")
    for file in files:
        problems = read_problems(file)
        spans = [problem for problem in problems if problem.columns.get("answer_type") in ("span", "multi-span")]
        report(f"{file}\toperands", [problem for problem in problems if gold_operands(problem)], keeps_operands)
        report(f"{file}\tspans", [span for span in spans if quotes_answer(span, span.query.context)], quotes_answer)


if __name__ == "__main__":
    main(sys.argv[1:])
