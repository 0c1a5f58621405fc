"""Where each figure that a step calculates with came from. A small PRM cannot match figures to cells by itself."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from rlprm.arithmetic import CONSTANT, format_number, numbers_in
from rlprm.files.numbers import YEAR
from rlprm.knowledge.figures import figures_of
from rlprm.knowledge.retrieval import tokenize
from rlprm.types import Query

_MOST_SOURCES = 2
_RUN = re.compile(r"[-+*/^\N{MULTIPLICATION SIGN}÷()$€£%\d., ]+")
_OPERATION = re.compile(r"\d[%) ]*[-+*/^\N{MULTIPLICATION SIGN}÷][-($€£. ]*\d")


class _Source(NamedTuple):
    figure: str
    name: str
    """The words by which a step would cite it, between spaces; empty if it has none."""
    place: str


class _Line(NamedTuple):
    """As in `label = formula = calculation = results`. A figure that is only looked up is operand and result."""

    label: str
    formula: str
    operands: list[str]
    results: list[str]

    @classmethod
    def read(cls, text: str) -> "_Line":
        sides = text.split("=")
        for place, side in enumerate(sides[:-1]):
            if calculation := next(filter(_OPERATION.search, _RUN.findall(side)), None):
                results = [figure for later in sides[place + 1 :] for figure in _figures(later)[:1]]
                return cls(sides[0].strip() * bool(place), " ".join(sides[1:place]), _figures(calculation), results)
        if len(sides) == 1:
            return cls("", "", [], _figures(text))
        return cls(sides[0].strip(), " ".join(sides[1:-1]), _figures(sides[-1])[:1], _figures(sides[-1])[:1])


def trace_operands(query: Query, step: str, earlier: Sequence[str]) -> Iterator[str]:
    """A sentence on each operand. If its line names rows or earlier results, an operand should come from those."""
    sources = list(_given(query.question, query.context))
    for number, text in enumerate([*earlier, step], start=1):
        for line in map(_Line.read, text.splitlines()):
            if number > len(earlier):
                yield from _traced(line, sources)
            place = line.label or f"the result of step {number}"
            sources[:0] = [_Source(figure, _phrase(line.label), place) for figure in line.results]  # the latest first


def _traced(line: _Line, sources: Sequence[_Source]) -> Iterator[str]:
    names = _names_in(line.formula, sources)
    for figure in dict.fromkeys(line.operands):
        found = [source for source in sources if source.figure == figure]
        named = [source for source in found if source.name in names]
        places = " or ".join(list(dict.fromkeys(source.place for source in named or found))[:_MOST_SOURCES])
        if named or (found and not names):
            yield f"{figure} is {places}."
        elif figure in _figures(line.formula) or (not line.formula and CONSTANT.fullmatch(figure)):
            yield f"{figure} is a constant."
        else:
            yield (
                f"{figure} has no source that the step names: it is {places}." if found else f"{figure} has no source."
            )


def _names_in(formula: str, sources: Sequence[_Source]) -> set[str]:
    """The longest first, so that "cost of revenue" does not also name "revenue"."""
    words, found = _phrase(formula), set()
    for name in sorted({source.name for source in sources} - {""}, key=lambda name: (-len(name), name)):
        if name in words:
            words = words.replace(name, " | ")
            found.add(name)
    return found


@lru_cache(maxsize=256)
def _given(question: str, context: str) -> tuple[_Source, ...]:
    cells, prose = [], []
    for figure in figures_of(context):
        for written in map(format_number, figure.spellings):
            if row := figure.row:
                place = ", ".join(filter(None, [row.subject, figure.column, *row.notes]))
                cells.append(_Source(written, _phrase(row.label), place))
            else:
                prose.append(_Source(written, "", "in the text"))
    return *cells, *(_Source(format_number(each), "", "in the question") for each in numbers_in(question)), *prose


def _figures(text: str) -> list[str]:
    return [token for token in tokenize(text) if token[0].isdecimal()]


def _phrase(text: str) -> str:
    words = [token for token in tokenize(text) if not YEAR.fullmatch(token)]
    return f" {' '.join(words)} " if words else ""
