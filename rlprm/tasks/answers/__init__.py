"""Finds a response's final answer and checks it against gold, strictly enough to serve as a reward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from rlprm.tasks.answers.extraction import final_answers, without_explanation
from rlprm.tasks.answers.numeric import CheckerSettings, result_of, states_number
from rlprm.tasks.answers.quantities import find_quantities, parse_quantity
from rlprm.tasks.answers.spans import VERDICTS, chosen_letter, chosen_verdict, gold_letter, states_span, states_spans
from rlprm.tasks.answers.symbolic import looks_symbolic, same_expression
from rlprm.tasks.answers.wording import Asked, as_latex, asked_for, plain, trim
from rlprm.types import Answer

_DEFAULTS = CheckerSettings()


@dataclass(frozen=True)
class Grade:
    correct: bool
    answer: str | None
    """The text that was graded; None if the response gives no answer, or several that conflict."""
    timed_out: bool = False
    """Whether a symbolic comparison reached its deadline, which counts as wrong."""


def extract_answer(response: str) -> str | None:
    """The response's explicit final answer; None if it states none, or several that conflict."""
    answers, marked = final_answers(response)
    return _agreed(answers) if answers and marked else None


def final_answer(response: str, options: Mapping[str, str]) -> str | None:
    """The answer that `grade` would check, found without gold. Of options, it is the letter."""
    answers, _ = final_answers(response, multiple_choice=bool(options))
    if not answers:
        return None
    if options:
        letters = {chosen_letter(plain(answer), options) for answer in answers}
        return letters.pop() if len(letters) == 1 else None
    return _agreed(answers) or (answers[0] if all(same_answer(answers[0], other) for other in answers) else None)


@lru_cache(maxsize=2**16)
def same_answer(first: str, second: str) -> bool:
    """Whether one would be right if the other were gold. Of two numbers, each must be: 1.54 is not a vote for 1.5."""
    first, second = _gist(first), _gist(second)
    enough = all if parse_quantity(plain(first)) and parse_quantity(plain(second)) else any
    try:
        pairs = (first, second), (second, first)
        return first == second or enough(_matches(*pair, Asked(), _DEFAULTS, marked=True) for pair in pairs)
    except TimeoutError:
        return False


def first_spellings(answers: Sequence[str | None]) -> list[str | None]:
    """Each answer as the first that means the same spelt it, so that votes can be counted."""
    spelt: dict[str, str] = {}
    for answer in dict.fromkeys(each for each in answers if each is not None):
        same = (first for other, first in spelt.items() if same_answer(_bare(other), _bare(answer)))
        spelt[answer] = next(same, answer)
    return [answer and spelt[answer] for answer in answers]


@lru_cache(maxsize=1024)
def _bare(answer: str) -> str:
    """The number that a sentence gives as its answer, or else the answer as it is."""
    text = plain(answer)
    numbers = (text[start:end] for _, start, end in find_quantities(text))
    return next((number for number in numbers if same_answer(answer, number)), answer)


def grade(
    response: str,
    gold: Answer,
    options: Mapping[str, str] | None = None,
    settings: CheckerSettings = _DEFAULTS,
    *,
    question: str = "",
) -> Grade:
    """Checks the last answer that the response states or, if it marks none, its one line or its conclusion.

    `question` settles whether a bare gold is a percentage, whether a fall is negative, and whether order matters.
    """
    options, asked = options or {}, asked_for(question)
    gold = _final_gold(gold)
    letter = gold_letter(plain(gold), options) if isinstance(gold, str) else None
    answers, marked = final_answers(response, question, multiple_choice=letter is not None)
    if not answers:
        return Grade(correct=False, answer=None)
    matches = partial(_matches, asked=asked, settings=settings, marked=marked)

    def is_right(answer: str) -> bool:
        if letter is not None:
            return chosen_letter(plain(answer), options) == letter
        if isinstance(gold, str):
            return matches(answer, gold)
        return states_spans(plain(answer), [*map(plain, gold)], matches, asked)

    try:
        # Several spans may be given in a box each.
        correct = all(map(is_right, answers)) or (not isinstance(gold, str) and is_right("; ".join(answers)))
    except TimeoutError:
        return Grade(correct=False, answer=_agreed(answers), timed_out=True)
    return Grade(correct, _agreed(answers) or (answers[-1] if correct else None))


def names_options(gold: Answer, options: Mapping[str, str]) -> bool:
    """Whether the gold, or each of its spans, is one option's letter or text."""
    gold = _final_gold(gold)
    return all(gold_letter(plain(span), options) in options for span in ([gold] if isinstance(gold, str) else gold))


def _gist(answer: str) -> str:
    """The verdict, letter or number that an answer comes to; otherwise the answer."""
    text = plain(answer)
    number = result_of(text)
    return chosen_verdict(text) or chosen_letter(text, {}) or (number if parse_quantity(number) else answer)


def _final_gold(gold: Answer) -> Answer:
    """Unwraps a set of one span, and cuts a worked solution down to its answer."""
    if not isinstance(gold, str):
        return gold[0] if len(gold) == 1 else gold
    return extract_answer(gold) or gold


def _matches(answer: str, gold: str, asked: Asked, settings: CheckerSettings, *, marked: bool) -> bool:
    answer_text, gold_text = plain(answer), plain(gold)
    if quantity := parse_quantity(gold_text):
        result = result_of(answer_text) if marked else answer_text
        return states_number(result, quantity, asked, settings, marked=marked)
    if verdict := VERDICTS.get(gold_text.lower()):
        return chosen_verdict(answer_text) == verdict
    if looks_symbolic(gold_text):
        expression, explained = trim(answer), without_explanation(trim(answer))
        if not looks_symbolic(expression.removeprefix(explained)):  # What was cut is prose, and no factor.
            expression = trim(explained)
        return same_expression(as_latex(expression), as_latex(trim(gold)), settings.deadline_seconds)
    return states_span(answer_text, gold_text)


def _agreed(answers: list[str]) -> str | None:
    """The first answer, if the others only restate it."""
    first, *others = map(_without_remark, answers)
    return first if all(_restates(other, first) or _restates(first, other) for other in others) else None


def _without_remark(answer: str) -> str:
    """Cuts "4. I hope it is correct" to "4". In other answers than numbers, what follows may be part of them."""
    number = trim(without_explanation(answer))
    return number if parse_quantity(plain(number)) else answer


def _restates(answer: str, original: str) -> bool:
    answer, original = plain(answer), plain(original)
    if quantity := parse_quantity(original):
        return states_number(result_of(answer), quantity, Asked(), _DEFAULTS, marked=True)
    if letter := chosen_letter(original, {}):
        return chosen_letter(answer, {}) == letter
    return answer.casefold().replace(" ", "") == original.casefold().replace(" ", "")
