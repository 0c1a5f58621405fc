"""Undoes the damage in FinQA's text: numbers written twice, and punctuation left as hexadecimal code points.

The codes 2013 and 2014 (dashes), 2022 (a bullet) and a lone 2019 (an apostrophe) may be years, so prose keeps them.
"""

import re
from collections.abc import Sequence

_REPAIRS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![\d.])(-([\d.]+)) \( \2 \)", r"\1"),  # -17 ( 17 )
        (r"(?<![\d.])([\d.][-\d.]*)% \( -?\1 % \)", r"\1%"),  # 8% ( 8 % )
        (r" % \( % \)", "%"),
        (r" 2019(s|t|re|ve|ll)\b", r"'\1"),
        (r"\b2018 2018(?=[a-z])(.{1,120}?) 2019 2019\b", r'"\1"'),
        (r"(?<![\w.])201c ?", '"'),
        (r" ?(?<![\w.])201d", '"'),
        (r"(?<![\w.])20ac ?", "€"),
        (r"(?<![\w.])00a3 ?", "£"),
        (r"(?<![\w.])00a5 ?", "¥"),
        (r" ?(?<![\w.])(?:00a0|00ae|200b|25aa|25cf|25e6|f0b7)", ""),  # spaces, marks and bullets
        (r"\\+n$", ""),
    ]
]
_DASH_CODE = re.compile(r"201[34]")
_DASH = re.compile(r"[\u2013\u2014]")


def clean_text(text: str) -> str:
    text = " ".join(text.split())
    for pattern, replacement in _REPAIRS:
        text = pattern.sub(replacement, text)
    return text.strip()


def clean_table(table: Sequence[Sequence[object]], original: Sequence[Sequence[object]]) -> list[list[str]]:
    """`original` is the table before FinQA processed it, if known. It shows which "2014" was a dash."""
    rows = [[clean_text("" if cell is None else str(cell)) for cell in row] for row in table]
    # Aligned from the bottom, because FinQA merges header rows.
    for row, original_row in zip(reversed(rows), reversed(original), strict=False):
        if len(row) == len(original_row):
            row[:] = map(_restore_dashes, row, map(str, original_row))
    return rows


def _restore_dashes(cell: str, original: str) -> str:
    codes, dashes = _DASH_CODE.findall(cell), _DASH.findall(original)
    only_dashes = len(codes) == len(dashes) and not _DASH_CODE.search(original.replace(",", ""))
    return _DASH_CODE.sub("-", cell) if only_dashes else cell
