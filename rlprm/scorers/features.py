"""What can be said of a step without a language model: where its operands came from, and whether it fits the question.

Saved forests know features by name. To change what one means, give it a new name.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from statistics import fmean

from rlprm.arithmetic import numbers_in
from rlprm.knowledge.figures import Figure, figures_of
from rlprm.knowledge.retrieval import Index, tokenize
from rlprm.knowledge.tables import years_in
from rlprm.scorers.working import Operation, Term, Working, form_of, operands_of, without_percent_factor
from rlprm.tasks.answers.extraction import final_answers
from rlprm.tasks.answers.quantities import find_quantities
from rlprm.tools.calculator import check_equations
from rlprm.types import Passage, Query, Trace

Features = dict[str, float]


class _Question:
    """What a question asks for, and how well each figure of its context matches that."""

    def __init__(self, query: Query, with_context: bool) -> None:
        figures = figures_of(query.context) if with_context else ()
        self.tokens, self.years = tokenize(query.question), set(years_in(query.question))
        self.words = set(filter(str.isalpha, self.tokens))
        self.names = self.words & {word for each in figures if each.row for word in _words(each)}
        subjects = list(dict.fromkeys(each.subject for each in figures))
        scores = Index([Passage("", each) for each in subjects]).relative_scores(" ".join(sorted(self.words)))
        self.relevance = dict(zip(subjects, scores.tolist(), strict=True))
        self.figures = sorted(figures, key=self._likelihood, reverse=True)
        self.numbers = set(numbers_in(f"{query.question} {query.context * with_context}"))

    def features(self) -> Features:
        """Words that name a row say where to look. The others say what to do."""
        return {f"asks {word}": 1 for word in self.words - self.names} | {"years asked": len(self.years)}

    def first_mention(self, words: set[str]) -> int:
        return next((place for place, word in enumerate(self.tokens) if word in words), len(self.tokens))

    def _likelihood(self, figure: Figure) -> float:
        return self.relevance[figure.subject] + (figure.year in self.years) + bool(figure.row)


_question = lru_cache(maxsize=256)(_Question)


def step_features(trace: Trace, with_context: bool = True) -> list[Features]:
    """For each step, from the query and the steps up to it. A feature that is 0 is left out."""
    question = _question(trace.query, with_context)
    working, seen = Working(trace.query.question, question.figures), set(question.numbers)
    found, has_answered = [], False
    for step in trace.steps:
        results = working.read(step)
        new = set(numbers_in(step.replace("%", ""))) - seen
        own = question.features() | {
            "follows the answer": has_answered,
            "words": len(step.split()),
            "numbers": len(numbers_in(step)),
            "equations": len(results),
            "false equation": any(", not " in said or "cannot" in said for said in check_equations(step)),
            "numbers from nowhere": sum(not (working.result(each) or working.result(-each)) for each in new),
        }
        seen.update(numbers_in(step))
        answers, is_stated = final_answers(step)
        if is_stated:
            own, has_answered = own | {"is the answer": 1} | _answer(question, working, " or ".join(answers)), True
        elif results:
            own |= _calculation(question, *results[-1])
        found.append({name: float(value) for name, value in own.items() if value})
    return found


def _answer(question: _Question, working: Working, answer: str) -> Features:
    """An answer that restates a result is judged by all that went into that result."""
    if len(quantities := find_quantities(answer)) != 1:
        return {"answer is no number": 1}
    ((quantity, _, end),) = quantities
    value = quantity.as_decimal
    own: Features = {
        "answer is a percentage": quantity.is_percentage,
        "answer has a scale": quantity.scale > 1,
        "answer goes on": end < len(answer.rstrip(". ")),
    }
    for how, restated in {"a result": value, "100 times a result": value.scaleb(-2), "minus a result": -value}.items():
        if term := working.result(restated):
            own |= {f"answer is {how}": 1, "answer passes over a later result": term is not working.results[-1][1]}
            return own | _calculation(question, value, term)
    return own | {f"answer from {working.operand(value).origin}": 1}


def _calculation(question: _Question, result: Decimal, whole: Term) -> Features:
    term = without_percent_factor(whole)
    operands = operands_of(term)
    figures = [each.figure for each in operands if each.figure]
    origins = [f"operand from {each.origin}" for each in operands]
    last = [f"ends with {term.name}"] if isinstance(term, Operation) else []
    own: Features = dict.fromkeys([f"form {form_of(term)}", *last, *origins, *_layout(question, term)], 1)
    own |= {
        "operands": len(operands),
        "times 100": term is not whole,
        "result is negative": result < 0,
        "result is 0": not result,
        "result is below 1": abs(result) < 1,
        "result is over 100": abs(result) > 100,
        "operand is a year": any(years_in(str(each.value)) and each.origin != "cell" for each in operands),
        "operand has the other sign": any(each.figure and each.value * each.figure.value < 0 for each in operands),
        "operand is written with %": any(each.is_percentage for each in operands),
        "share of percentages": fmean([each.is_percentage for each in figures] or [0]),
    }
    return own | (_fit(question, figures) if figures else {})


def _fit(question: _Question, figures: Sequence[Figure]) -> Features:
    """Whether these are the figures that the question is about."""
    relevance = [question.relevance[each.subject] for each in figures]
    asked_shares = [len(question.words & _words(each)) / max(len(_words(each)), 1) for each in figures]
    words, years = set().union(*map(_words, figures)), {each.year for each in figures if each.year}
    asked_years = question.years & {each.year for each in question.figures}
    span = range(min(asked_years), max(asked_years) + 1) if asked_years else years
    passages = {each.passage for each in figures}
    return {
        "least relevance": min(relevance),
        "most relevance": max(relevance),
        "uses the best row": max(relevance) == 1,
        "least share of a name that is asked": min(asked_shares),
        "mean share of a name that is asked": fmean(asked_shares),
        "share of asked names left out": len(question.names - words) / max(len(question.names), 1),
        "asked year left out": bool(asked_years - years),
        "year outside those asked": any(year not in span for year in years),
        "share of its rows that is used": len(set(figures)) / sum(f.passage in passages for f in question.figures),
    }


def _layout(question: _Question, term: Term) -> Iterator[str]:
    """For each operation, how the first figures of its two sides lie in the context."""
    if not isinstance(term, Operation):
        return
    for part in term.parts:
        yield from _layout(question, part)
    left, right = (operands_of(part)[0].figure for part in (term.parts[0], term.parts[-1]))
    if not (left and right):
        return
    if left.year and right.year and left.year != right.year:
        yield f"{term.name} in {len({left.passage, right.passage})} rows, years {_order(left.year, right.year)}"
    elif left.passage == right.passage:
        yield f"{term.name} in a row, columns {_order(left.place, right.place)}"
    else:
        mentions = (
            question.first_mention(_words(own) - _words(other)) for own, other in [(left, right), (right, left)]
        )
        yield f"{term.name} in {len({left.column, right.column})} columns"
        yield f"{term.name}, mentions {_order(*mentions)}"
        yield f"{term.name}, sizes {_order(abs(left.value), abs(right.value))}"


def _order(first: int | Decimal, second: int | Decimal) -> str:
    return "rising" if first < second else "falling" if first > second else "equal"


def _words(figure: Figure) -> set[str]:
    return set(filter(str.isalpha, tokenize(f"{figure.subject} {figure.column}")))
