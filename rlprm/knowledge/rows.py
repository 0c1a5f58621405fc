"""A table's row in few tokens, for one question: "Revenue (millions): 2019 = 1640; 2018 = -95"."""

import re
from collections.abc import Container, Sequence
from dataclasses import replace
from decimal import Decimal

from rlprm.knowledge.retrieval import tokenize
from rlprm.knowledge.tables import Row

Cell = tuple[str, str]
"""A column's name, and a row's value in it."""

_SCALE = re.compile(r"\b(thousand|million|billion)s?\b|[$€£]\s?(?:m|bn|['\u2019]?000)\b", re.IGNORECASE)
_OWN_UNIT = re.compile(r"per (?:\w+ )?share|\bEPS\b|%", re.IGNORECASE)
_MONTH = r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"
_AROUND_YEAR = re.compile(
    rf"(?:\b\d\d?\s+)?{_MONTH}[\s.]*(?:\d\d?\b)?[\s,]*"
    r"|\b(?:(?:for )?(?:the )?years? end(?:ed|ing)?|fiscal(?: years?)?|as (?:of|at)|at)\b|\(\s*\w\s*\)",
    re.IGNORECASE,
)
_YEAR = re.compile(r"(?<![\d.$])((?:19|20)\d\d)(?!\d|\.\d)|\bFY? ?(\d\d)\b", re.IGNORECASE)
_PART_OF_YEAR = re.compile(rf"\b[QH][1-4]\b|quarter|{_MONTH}", re.IGNORECASE)
_SEVERAL_YEARS = re.compile(r"years|-year|(?:\d|two|three|four|five|ten) year|cumulative", re.IGNORECASE)
_OPEN_ENDED = re.compile(r"\b(?:since|after|before|beyond|prior to|until|onwards?|thereafter)\s+(?:\w+ )?\d", re.I)
_COMPARES_CHANGES = re.compile(r"(?:change|difference) .*(?:average|growth|(?:in|de)crease)|than", re.IGNORECASE)
_CHANGE = re.compile(
    r"\b(?:change|increase|decrease|variance|difference|growth|inc\W*dec|vs\b)|\d over \d", re.IGNORECASE
)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_FIGURE = re.compile(rf"(?P<sign>[-\u2212\u2013(]?)(?P<digits>{_DIGITS})(?P<close>%?\)?%?)")
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # may be 1250 or 1.25, so it stays as written
_NIL = re.compile(r"[-\u2012-\u2015]+%?")


def write_row(row: Row, question: str, has_namesake: bool) -> str:
    """Of its headers, it keeps the scale, the year, what tells it from others, and what the question mentions."""
    cells, shared = _shorten_names(_asked_years(row.cells, question))
    unexplained = {word for word in tokenize(question) if word.isalpha()} - {*tokenize(row.label), "year"}
    is_dated = any(_years(name) for name in (row.label, *dict(cells)))

    def is_needed(header: str) -> bool:
        is_mentioned = not unexplained.isdisjoint(tokenize(_SCALE.sub("", _AROUND_YEAR.sub("", header))))
        return is_mentioned or (not is_dated and bool(_years(header)))

    shown = row if has_namesake or not row.label or is_needed(row.section) else replace(row, section="")
    notes = [note for note in (*row.notes, shared) if is_needed(note)]
    scale = _SCALE.search(" ".join([*row.notes, shared, row.section]))
    is_in_own_unit = _OWN_UNIT.search(row.label) or all("%" in value for _, value in cells)
    if scale and not is_in_own_unit and not _SCALE.search(" ".join([shown.subject, *notes, *dict(cells)])):
        notes.append(f"{scale[1].lower()}s" if scale[1] else scale[0])
    return replace(shown, notes=tuple(notes), cells=tuple((name, _plain(value)) for name, value in cells)).text


def _asked_years(cells: Sequence[Cell], question: str) -> list[Cell]:
    """Columns by year: the latest first, and only those that the question can need."""
    years = {name: found[0] for name, _ in cells if len(found := _years(name)) == 1}
    if len(set(years.values())) < 2:
        return list(cells)
    dated = [cell for cell in cells if cell[0] in years]
    if years[dated[0][0]] < years[dated[-1][0]] and all(_PART_OF_YEAR.search(name) for name in years):
        dated.reverse()
    span = _span_asked(question, set(years.values()))
    dated = sorted((cell for cell in dated if years[cell[0]] in span), key=lambda cell: -years[cell[0]])
    # A column of changes only restates the years' figures.
    return dated + [(name, value) for name, value in cells if name and name not in years and not _CHANGE.search(name)]


def _span_asked(question: str, years: set[int]) -> Container[int]:
    """From the first year named to the last. A change in a year needs the year before it too."""
    asked = set(_years(question))
    if not asked or not asked <= years or _OPEN_ENDED.search(question):
        return years
    if len(asked) == 1:
        return years if _SEVERAL_YEARS.search(question) else range(min(asked) - 1, max(asked) + 1)
    return range(min(asked) - bool(_COMPARES_CHANGES.search(question)), max(asked) + 1)


def _years(text: str) -> list[int]:
    return [int(whole or f"20{short}") for whole, short in _YEAR.findall(text)]


def _shorten_names(cells: Sequence[Cell]) -> tuple[list[Cell], str]:
    """Without dates that no column needs, and without the words that all names share, which are returned."""
    names = [name for name, _ in cells]
    undated = [_AROUND_YEAR.sub("", name) if _years(name) else name for name in names]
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
    if "." in digits and not _DOTTED_THOUSANDS.fullmatch(digits):
        digits = f"{Decimal(digits).normalize():f}"
    return "-" * bool(figure["sign"]) + digits + "%" * ("%" in figure["close"])
