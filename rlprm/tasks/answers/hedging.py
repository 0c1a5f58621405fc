"""Words that stop an answer from being a commitment."""

import re

_DOUBT = r"or|either|maybe|perhaps|possibly|alternatively|unless"
_DENIAL = r"not|never|neither|nor|cannot|except|wrong|incorrect"
_HEDGE = re.compile(rf"\b(?:{_DOUBT}|{_DENIAL})\b|n't\b|\?", re.I)
_SECOND_THOUGHT = re.compile(
    r"(?:^|[.,;] )(?:or|maybe|perhaps|alternatively|actually|wait)\b|\b(?:could|might|may) (?:also )?be\b", re.I
)
_EXPLANATION = re.compile(r"\. (?=[A-Z])|,? (?:because|since)\b|, (?:as|which)\b")


def is_hedged(text: str) -> bool:
    return _HEDGE.search(text) is not None


def without_explanation(answer: str) -> str:
    """Turns "5, because ..." into "5". An explanation that reopens the question is kept, to count against it."""
    start = _EXPLANATION.search(answer)
    if start is None or _SECOND_THOUGHT.search(answer, start.start()):
        return answer
    return answer[: start.start()]
