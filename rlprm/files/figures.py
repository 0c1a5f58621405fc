"""What the cells of a financial table hold."""

import re

CURRENCY = re.compile(r"\(?[A-Z]{0,2}[$€£¥₹]")
"""A sign that is typeset apart from its figure, as `CLOSING` is."""
CLOSING = re.compile(r"\)%?|%\)?")
YEAR = re.compile(r"(?<![\d.,$])(?:19|20)\d\d(?!\d|[.,]\d)")
UNIT_NOTE = re.compile(
    r"(?=.{0,120}$).*(?:\bin|[$€£]) ?(?:\w+ )?(?:thousands|millions|billions|'?000s?)\b.*(?<!\.)", re.I
)

_SIGNS = r"(?:[-+(\u2212\u2013 ]|[A-Z]{0,2}[$€£¥₹])*"
_FIGURE = re.compile(rf"{_SIGNS}(?:\.?\d+(?:[.,' ]\d+)*(?:[mkx]|bn)?|[-\u2012-\u2015]+)[ )%€*]*(?:\^\S+)?")
_HEADING_NUMBER = re.compile(r"(?:19|20)\d\d[*]*(?:\^\S+)?|\D*000\)?")


def is_figure(cell: str) -> bool:
    """A number with its signs, or the dash that stands for none."""
    return bool(_FIGURE.fullmatch(cell))


def is_amount(cell: str) -> bool:
    """A figure that is no year or unit, and so belongs in a table's body."""
    return is_figure(cell) and not _HEADING_NUMBER.fullmatch(cell)
