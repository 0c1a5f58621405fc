"""A table whose columns are marked only by where its cells stand."""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import inf
from statistics import fmean

from more_itertools import sliced

from rlprm.files.figures import UNIT_NOTE, is_amount, is_figure
from rlprm.files.pages.lines import Box, Line

Row = list[str]
Span = tuple[float, float]

INDENT = 4
"""The most that a label or a paragraph is set in, as a multiple of the type's size."""
_UNFINISHED = re.compile(r"(?:,|\b(?:and|or|of|for|to|in|on|from|by|the|before|after))$")


def has_amount(line: Line) -> bool:
    return any(is_amount(cell.text) for cell in line[1:] or line)


def values_edge(rows: Sequence[Line]) -> float:
    """Where the first column after the labels starts."""
    return min(row[1].left for row in [row for row in rows if has_amount(row)] or rows)


def grid_of(lines: Sequence[Line]) -> list[Row]:
    """Its header as one row, with blanks if it has none; then its body."""
    rows = [line for line in lines if len(line) > 1]
    labels, first = _labels(lines, rows), next(filter(has_amount, rows), None)
    values = [line[bool(label) :] for line, label in zip(lines, labels, strict=True)]
    above = values[: lines.index(first) if first else lines.index(rows[0]) + 1]
    height = max((number for number, cells in enumerate(above, start=1) if cells), default=0)
    columns = _columns([cells for cells in values[height:] if not first or has_amount(cells)] or values)

    shared, names = [], [""] * len(columns)
    for number, cells in enumerate(values[:height], start=1):
        is_over_all = number < height and len(cells) == 1 < len(columns) and _are_centred(cells, columns)
        if is_over_all or (len(cells) == 1 and UNIT_NOTE.fullmatch(cells[0].text) and height > 1):
            shared.append(cells[0].text)  # as "Year ended December 31," is said of every column
        else:
            names = _stacked(names, _headings(cells, columns))
    body = [[label, *_placed(cells, columns)] for label, cells in zip(labels[height:], values[height:], strict=True)]
    return [[" ".join(filter(None, [*shared, *labels[:height]])), *names], *_unwrapped(body, lines[height:])]


def _labels(lines: Sequence[Line], rows: Sequence[Line]) -> list[str]:
    """Each line's first cell, unless that is a value or a heading over values."""
    edge, margin, widest = values_edge(rows), min(row[0].left for row in rows), max(map(len, rows))

    def is_label(line: Line) -> bool:
        cell = line[0]
        if len(line) == widest or (len(line) > 1 and has_amount(line)):
            return cell.right < edge if is_figure(cell.text) else cell.centre < edge
        return cell.centre < edge and cell.left - margin < max(edge - cell.right, INDENT * cell.size)

    return [line[0].text if is_label(line) else "" for line in lines]


def _columns(rows: Sequence[Line]) -> list[Span]:
    """Cells that overlap, or all but touch and never share a line, are of one column."""
    groups: list[list[Box]] = []
    for cell in sorted((cell for row in rows for cell in row), key=lambda cell: cell.left):
        last = groups[-1] if groups else []
        gap = cell.left - max((other.right for other in last), default=-inf)
        if gap < 0 or (gap < cell.size and all(abs(other.base - cell.base) > cell.size / 2 for other in last)):
            last.append(cell)
        else:
            groups.append([cell])
    return [(group[0].left, max(cell.right for cell in group)) for group in groups]


def _overlap(cell: Box, column: Span) -> float:
    """Negative for the distance between them."""
    return min(cell.right, column[1]) - max(cell.left, column[0])


def _placed(cells: Line, columns: Sequence[Span]) -> Row:
    if len(cells) == len(columns):
        return [cell.text for cell in cells]
    row = [""] * len(columns)
    for cell in cells:
        place = max(range(len(columns)), key=lambda place: _overlap(cell, columns[place]))
        row[place] = f"{row[place]} {cell.text}".strip()
    return row


def _headings(cells: Line, columns: Sequence[Span]) -> Row:
    """A heading over several columns stands in each."""
    if cells and len(cells) < len(columns) and _are_centred(cells, columns):
        return [cell.text for cell in cells for _ in range(len(columns) // len(cells))]
    covering = (next((cell.text for cell in cells if _overlap(cell, column) > 0), "") for column in columns)
    return [own or wider for own, wider in zip(_placed(cells, columns), covering, strict=True)]


def _are_centred(cells: Line, columns: Sequence[Span]) -> bool:
    """Whether each is over the middle of an equal share of the columns."""
    if len(columns) % len(cells):
        return False
    shares = sliced(columns, len(columns) // len(cells))
    return all(
        fmean(own[0]) < cell.centre < fmean(own[-1]) - cell.size for cell, own in zip(cells, shares, strict=True)
    )


def _stacked(upper: Row, lower: Row) -> Row:
    return [f"{above} {below}".strip() for above, below in zip(upper, lower, strict=True)]


def _unwrapped(rows: Sequence[Row], lines: Sequence[Line]) -> list[Row]:
    """A long cell runs on to further lines, and the row's figures may be level with any of them."""
    drops = [lower[0].base - upper[0].base for upper, lower in pairwise(lines)]
    between_rows = (drop for drop, pair in zip(drops, pairwise(rows), strict=True) if all(map(_has_figure, pair)))
    pitch = min(between_rows, default=0)
    whole = list(rows[:1])
    for row, drop, next_drop in zip(rows[1:], drops, [*drops[1:], inf], strict=False):
        is_close = drop < 0.9 * pitch and (_has_figure(row) or drop < 1.05 * next_drop)
        if _can_join(whole[-1], row) and (is_close or _continues(row, whole[-1])):
            whole[-1] = _stacked(whole[-1], row)
        else:
            whole.append(row)
    return whole


def _has_figure(row: Row) -> bool:
    return any(map(is_figure, row[1:]))


def _can_join(upper: Row, lower: Row) -> bool:
    """Without mixing the figures of two rows, or putting words into a figure's cell."""
    clashes = any(a and b and (is_figure(a) or is_figure(b)) for a, b in zip(upper[1:], lower[1:], strict=True))
    return not clashes and not (_has_figure(upper) and _has_figure(lower))


def _continues(row: Row, above: Row) -> bool:
    if not row[0]:
        return not above[0].endswith(":")
    is_titled = row[0].endswith(":") or above[0].endswith(":")
    runs_on = row[0][0].islower() or bool(_UNFINISHED.search(above[0]))
    return runs_on and not is_titled and not (any(row[1:]) and any(above[1:]))
