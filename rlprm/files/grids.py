"""A sheet's cells, before anything is known of its headings."""

from dataclasses import dataclass

Rows = list[tuple[int, list[str]]]
"""Each with its number in the file."""


class Typed(str):
    """The text of a cell that the file itself marks as a number or a date, so that no locale applies to it."""


@dataclass(frozen=True)
class Grid:
    place: str
    """For messages, with a row's number to follow: "f.csv, line"."""
    rows: Rows
    delimiter: str | None = None
    """None in a workbook."""


def clean(cell: str) -> str:
    """Without the spaces, seen or unseen, that pasting leaves at its ends."""
    return cell.strip().strip("\ufeff\u200b").strip()
