"""Where each figure that a step calculates with came from. A small PRM cannot match figures to cells by itself."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rlprm.knowledge.contexts import rows_and_prose
from rlprm.knowledge.retrieval import tokenize
from rlprm.types import Query

_MOST_SOURCES = 2


class _Source(NamedTuple):
    figure: str
    name: str
    """The words by which a step would cite it, between spaces; empty if it has none."""
    place: str


def trace_operands(query: Query, step: str, earlier: Sequence[str]) -> Iterator[str]:
    """A sentence on each operand. If the step names rows or earlier results, its operands should come from those."""
    sides = step.split("=")
    calculation = sides[-2] if len(sides) > 1 else ""
    formula = _phrase(" ".join(sides[1:-1]))  # without the step's own name
    sources = [*_results(earlier), *_given(query.question, query.context)]
    names = {source.name for source in sources if source.name and source.name in formula}
    for figure in dict.fromkeys(_figures(calculation)):
        found = [source for source in sources if source.figure == figure]
        named = [source for source in found if source.name in names]
        places = " or ".join(list(dict.fromkeys(source.place for source in named or found))[:_MOST_SOURCES])
        if not found:
            yield f"{figure} has no source."
        elif names and not named:
            yield f"{figure} has no source that the step names: it is {places}."
        else:
            yield f"{figure} is {places}."


def _results(steps: Sequence[str]) -> Iterator[_Source]:
    """The latest first."""
    for number, step in reversed(list(enumerate(steps, start=1))):
        label, *sides = step.split("=")
        name = "" if _figures(label) and len(sides) == 1 else _phrase(label)
        for figure in _figures(sides[-1] if sides else "")[:1]:
            yield _Source(figure, name, label.strip() if name else f"the result of step {number}")


@lru_cache(maxsize=256)
def _given(question: str, context: str) -> list[_Source]:
    rows, prose = rows_and_prose(context)
    cells = [
        _Source(figure, _phrase(row.label), ", ".join(filter(None, [row.subject, column, *row.notes])))
        for row in rows
        for column, value in row.cells
        for figure in _figures(value)
    ]
    texts = {"in the question": question, "in the text": prose}
    return [*cells, *(_Source(figure, "", place) for place, text in texts.items() for figure in _figures(text))]


def _figures(text: str) -> list[str]:
    return [token for token in tokenize(text) if token[0].isdigit()]


def _phrase(text: str) -> str:
    words = [token for token in tokenize(text) if not token[0].isdigit()]
    return f" {' '.join(words)} " if words else ""
