"""A table's row in few tokens, for one question: "Revenue (millions): 2019 = 1640; 2018 = -95"."""

import re
from collections.abc import Sequence
from decimal import Decimal

from rlprm.knowledge.retrieval import tokenize
from rlprm.knowledge.tables import YEAR, Row

Cell = tuple[str, str]
"""A column's name, and a row's value in it."""

_SCALE = re.compile(r"\b(thousand|million|billion)s?\b", re.IGNORECASE)
_MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"
_AROUND_YEAR = re.compile(
    rf"(?:\b\d\d?\s+)?{_MONTH}[\s.]*(?:\d\d?\b)?[\s,]*"
    r"|\b(?:(?:for )?(?:the )?years? end(?:ed|ing)?|fiscal(?: years?)?|as (?:of|at)|at)\b|\(\s*\w\s*\)",
    re.IGNORECASE,
)
_ASKED_YEAR = re.compile(r"(?<!\d)(?:19|20)\d\d(?!\d)")
_SEVERAL_YEARS = re.compile(r"years|-year|year period|since|cumulative", re.IGNORECASE)
_CHANGE = re.compile(r"change|increase|decrease|variance|difference|growth|\binc\b|\bvs\b|\d over \d", re.IGNORECASE)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_FIGURE = re.compile(rf"(?P<sign>[-\u2212\u2013(]?)(?P<digits>{_DIGITS})(?P<close>%?\)?%?)")
_NIL = re.compile(r"[-\u2012-\u2015]+%?")


def write_row(row: Row, question: str, has_namesake: bool) -> str:
    """Of its headers, it keeps the scale, what tells columns and rows apart, and what the question mentions."""
    cells, shared = _shorten_names(_asked_years(row.cells, question))
    unexplained = {word for word in tokenize(question) if word.isalpha()} - {*tokenize(row.label), "year"}

    def is_mentioned(header: str) -> bool:
        return not unexplained.isdisjoint(tokenize(_SCALE.sub("", _AROUND_YEAR.sub("", header))))

    section = row.section if has_namesake or not row.label or is_mentioned(row.section) else ""
    subject = ", ".join(filter(None, [section, row.label]))
    notes = [note for note in (*row.notes, shared) if is_mentioned(note)]
    scale = _SCALE.search(" ".join([*row.notes, shared, row.section]))
    if scale and not _SCALE.search(" ".join([subject, *notes, *(name for name, _ in cells)])):
        notes.append(f"{scale[1].lower()}s")
    heading = f"{subject} ({'; '.join(notes)})".strip() if notes else subject
    facts = "; ".join(f"{name} = {_plain(value)}" if name else _plain(value) for name, value in cells)
    return ": ".join(filter(None, [heading, facts]))


def _asked_years(cells: Sequence[Cell], question: str) -> list[Cell]:
    """Columns by year: the latest first, from the last year asked about back to the one before the first."""
    years = {name: int(found[0]) for name, _ in cells if len(found := YEAR.findall(name)) == 1}
    if len(set(years.values())) < 2:
        return list(cells)
    asked = set(map(int, _ASKED_YEAR.findall(question)))
    is_bounded = len(asked) > 1 or (asked and not _SEVERAL_YEARS.search(question))
    span = range(min(asked) - 1, max(asked) + 1) if is_bounded and asked <= set(years.values()) else years.values()
    dated = sorted((cell for cell in cells if years.get(cell[0]) in span), key=lambda cell: -years[cell[0]])
    # A column of changes only restates the years' figures.
    return dated + [(name, value) for name, value in cells if name not in years and not _CHANGE.search(name)]


def _shorten_names(cells: Sequence[Cell]) -> tuple[list[Cell], str]:
    """Without dates that no column needs, and without the words that all names share, which are returned."""
    names = [name for name, _ in cells]
    undated = [_AROUND_YEAR.sub("", name) if YEAR.search(name) else name for name in names]
    words = [name.split() for name in (undated if len(set(undated)) == len(set(names)) else names)]
    shared = [word for own in words[:1] for word in own if all(word in each for each in words) and not word.isdigit()]
    if any(set(own) <= set(shared) for own in words) or len(words) == 1:
        shared = []
    shortened = [" ".join(word for word in own if word not in shared) for own in words]
    return [(name, value) for name, (_, value) in zip(shortened, cells, strict=True)], " ".join(shared)


def _plain(value: str) -> str:
    """As the calculator reads it: "$ (1,250)" is -1250."""
    bare = re.sub(r"[$€£¥]|(?<!\d)\s|\s(?!\d)", "", value)
    if _NIL.fullmatch(bare):
        return "0"
    figure = _FIGURE.fullmatch(bare)
    if not figure or (figure["sign"] == "(") != (")" in figure["close"]):
        return value
    digits = figure["digits"].replace(",", "")
    digits = f"{Decimal(digits).normalize():f}" if "." in digits else digits
    return "-" * bool(figure["sign"]) + digits + "%" * ("%" in figure["close"])
