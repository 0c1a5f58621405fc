"""Every figure of a context, with the row and column or the words that say what it is."""

import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from rlprm.arithmetic import NUMBER, to_decimal
from rlprm.knowledge.contexts import rows_and_sentences
from rlprm.knowledge.tables import TableRow, plain_figure, years_in

_FIGURE = re.compile(rf"(?P<sign>(?<![\w)%])-)?(?P<currency>[$€£] ?)?(?P<digits>{NUMBER})(?P<percent> ?%)?")
_WORDS_BEFORE, _WORDS_AFTER = 12, 6
_REACH = 200  # characters


class Figure(NamedTuple):
    value: Decimal
    is_percentage: bool
    passage: int
    """The number of its row or sentence."""
    place: int
    """Among that passage's figures."""
    subject: str
    """Its row's, or in prose the words around it."""
    year: int | None
    row: TableRow | None = None
    column: str = ""

    @property
    def spellings(self) -> tuple[Decimal, ...]:
        """Without its sign, since a minus may be an operator. A step may write "25%" as 0.25."""
        return (abs(self.value), abs(self.value) / 100) if self.is_percentage else (abs(self.value),)


@lru_cache(maxsize=256)
def figures_of(context: str) -> tuple[Figure, ...]:
    rows, sentences = rows_and_sentences(context)
    cells = [figure for number, row in enumerate(rows) for figure in _in_row(row, number)]
    return *cells, *(figure for number, text in enumerate(sentences, len(rows)) for figure in _in_prose(text, number))


def _in_row(row: TableRow, passage: int) -> Iterator[Figure]:
    for place, (column, text) in enumerate(row.cells):
        year = max(years_in(column) or years_in(row.subject), default=None)
        for found in _FIGURE.finditer(plain_figure(text)):
            yield Figure(_value(found), bool(found["percent"]), passage, place, row.subject, year, row, column)


def _in_prose(text: str, passage: int) -> Iterator[Figure]:
    """A figure's year is the nearest. If there are as many years as amounts, they pair off, as with "respectively"."""
    figures = list(_FIGURE.finditer(text))
    years = [found for found in figures if years_in(found[0])]
    amounts = [found for found in figures if found["percent"] or found["currency"]]
    paired = dict(zip(amounts, years, strict=True)) if len(amounts) == len(years) else {}
    for place, found in enumerate(figures):
        nearest = paired.get(found) or min(years, key=lambda each: abs(each.start() - found.start()), default=None)
        before, after = text[max(found.start() - _REACH, 0) : found.start()], text[found.end() : found.end() + _REACH]
        subject = " ".join([*before.split()[-_WORDS_BEFORE:], *after.split()[:_WORDS_AFTER]])
        yield Figure(
            _value(found), bool(found["percent"]), passage, place, subject, nearest and years_in(nearest[0])[0]
        )


def _value(found: re.Match[str]) -> Decimal:
    return to_decimal((found["sign"] or "") + found["digits"])
