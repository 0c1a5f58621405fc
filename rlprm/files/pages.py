"""Paragraphs and tables, recovered from where the words stand on a page."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise
from math import inf
from statistics import fmean

from more_itertools import sliced, split_when

from rlprm.files.numbers import UNIT_NOTE, YEAR, is_amount, is_figure
from rlprm.files.words import LIST_MARK, Box, Line, is_row, lines_of, text_of

Cells = list[str]
Span = tuple[float, float]
Block = str | list[Cells]
"""A paragraph, or a table with its header first."""

# From one line down to the next, as shares of the type's size.
_PARAGRAPH_SPACING, _TABLE_SPACING = 1.6, 3.5
_MOST_TITLES = 4  # lines without values between two rows of a table
_PAGE_FURNITURE = 3  # blocks, such as a running title, between the two parts of a table
_PROSE_WORDS, _PROSE_LINES, _WRAPPED_CHARACTERS = 5, 3, 30
_INDENT = 4  # the most that a label or a paragraph is set in, as a multiple of the type's size
_UNFINISHED = re.compile(r"(?:,|\b(?:and|or|of|for|to|in|on|from|by|the|before|after))$")


def blocks_of(pages: Sequence[list[Box]]) -> list[Block]:
    vocabulary = {word.text.lower().strip(".,;:") for page in pages for word in page}
    blocks: list[Block] = []
    for page in pages:
        own = [block for lines in _flows(lines_of(page)) for block in _blocks(lines, vocabulary)]
        own = [block for place, block in enumerate(own) if not (place in (0, len(own) - 1) and _is_page_number(block))]
        before = [block for block in blocks[-_PAGE_FURNITURE:] if isinstance(block, list)]
        after = [block for block in own[:_PAGE_FURNITURE] if isinstance(block, list)]
        if before and after and not any(after[0][0]) and len(after[0][0]) == len(before[-1][0]):
            after[0][0] = before[-1][0]  # the table goes on, under the last page's header
        blocks += own
    return blocks


def _is_page_number(block: Block) -> bool:
    return isinstance(block, str) and block.isdecimal() and len(block) < 4


def _flows(lines: list[Line]) -> Iterator[list[Line]]:
    """In reading order, where prose is set in columns."""
    starts = Counter(round(cell.left) for line in lines for cell in line if _is_prose(cell))
    for gutter in sorted(left - 1 for left, count in starts.items() if count >= _PROSE_LINES)[1:]:
        runs = [list(run) for _, run in groupby(lines, lambda line: any(c.left < gutter < c.right for c in line))]  # noqa: B023
        if any(_sides(run, gutter) for run in runs):
            for run in runs:
                yield from (flow for part in _sides(run, gutter) or [run] for flow in _flows(part))
            return
    yield lines


def _sides(lines: list[Line], gutter: float) -> list[list[Line]]:
    """Nothing, unless there is prose on both."""
    cells = [cell for line in lines for cell in line]
    sides = [cell for cell in cells if cell.right <= gutter], [cell for cell in cells if cell.left >= gutter]
    is_split = sum(map(len, sides)) == len(cells) and all(sum(map(_is_prose, own)) >= _PROSE_LINES for own in sides)
    return list(map(lines_of, sides)) if is_split else []


def _is_prose(cell: Box) -> bool:
    return cell.text.count(" ") + 1 >= _PROSE_WORDS


def _blocks(lines: list[Line], vocabulary: Collection[str]) -> Iterator[Block]:
    done = 0
    rows = [number for number, line in enumerate(lines) if is_row(line)]
    for run in _tables(lines, rows):
        edge = _values_edge([lines[number] for number in run])
        outside = (n + 1 for n in range(done, run[0]) if _is_outside(lines[n], [lines[number] for number in run]))
        start, end = run[0] - _header_height(lines[max(outside, default=done) : run[0] + 1], edge), run[-1] + 1
        while end < len(lines) and _runs_on(lines[end], lines[end - 1], edge):
            end += 1
        if (end - start > 1 and any(map(_has_amount, lines[start:end]))) or len(run) > 1:
            yield from _paragraphs(lines[done:start], vocabulary)
            yield _grid_of(lines[start:end])
            done = end
    yield from _paragraphs(lines[done:], vocabulary)


def _tables(lines: list[Line], rows: list[int]) -> Iterator[list[int]]:
    """The numbers of each one's rows."""

    def are_apart(above: int, below: int) -> bool:
        upper, lower, between = lines[above], lines[below], lines[above + 1 : below]
        edge, indent = min(upper[1].left, lower[1].left), min(upper[0].left, lower[0].left) + _INDENT * upper[0].size
        is_retitled = len(lower) != len(upper) and _spacing(upper, lower) > _TABLE_SPACING
        is_header = YEAR.search(text_of(lower[1:])) or lower[0].centre > upper[1].left or is_retitled
        is_section = _has_amount(lower) and text_of(lines[below - 1]).endswith(":")  # its title may be as wide as prose
        is_prose = any(line[0].left < min(indent, edge) and edge < line[0].right for line in between)
        return (
            bool(is_header and _has_amount(upper) and not _has_amount(lower))
            or len(between) > _MOST_TITLES
            or any(_spacing(lines[number], lines[number + 1]) > _TABLE_SPACING for number in range(above, below))
            or (is_prose and not is_section)
            or (_has_amount(upper) and any(_is_outside(line, [upper, lower]) for line in between))
        )

    return split_when(rows, are_apart)


def _is_outside(line: Line, rows: Sequence[Line]) -> bool:
    """Whether it starts well to the left of the rows, as the text around a centred table does."""
    return line[0].left < min(row[0].left for row in rows) - 2 * _INDENT * line[0].size


def _header_height(lines: list[Line], edge: float) -> int:
    """The last line is a table's first row. Its headings and unit may be above that, and above a section's title."""
    height = 0
    for count, (below, line) in enumerate(pairwise(reversed(lines)), start=1):
        if _spacing(line, below) > _TABLE_SPACING or _has_amount(line):
            break
        is_over_values = line[-1].centre > edge and line[-1].left > edge - 6 * line[0].size
        if is_over_values or (len(line) == 1 and UNIT_NOTE.fullmatch(line[0].text)):
            height = count
        elif height or count > _MOST_TITLES or line[-1].right > edge or not _has_amount(lines[-1]):
            break
    return height


def _runs_on(line: Line, above: Line, edge: float) -> bool:
    is_in_column = line[-1].right < edge or line[0].left > edge - line[0].size
    is_close = _spacing(above, line) < _PARAGRAPH_SPACING
    return not is_row(line) and is_in_column and line[0].text[0].islower() and is_close


def _spacing(upper: Line, lower: Line) -> float:
    return (lower[0].base - upper[0].base) / min(upper[0].size, lower[0].size)


def _paragraphs(lines: list[Line], vocabulary: Collection[str]) -> Iterator[str]:
    margin = max((line[-1].right for line in lines), default=0)

    def are_apart(upper: Line, lower: Line) -> bool:
        text, word = text_of(upper), lower[0].text.split()[0]
        if word[0].islower() and not LIST_MARK.fullmatch(word):
            return _spacing(upper, lower) > _TABLE_SPACING
        letter = (upper[-1].right - upper[0].left) / len(text)
        is_full = len(text) > _WRAPPED_CHARACTERS and margin - upper[-1].right < (len(word) + 8) * letter
        is_alike = _spacing(upper, lower) < _PARAGRAPH_SPACING and abs(upper[0].size / lower[0].size - 1) < 0.1
        return not is_full or not is_alike or bool(LIST_MARK.fullmatch(word)) or text.startswith("#")

    def mended(broken: re.Match[str]) -> str:
        return "".join(broken.groups()) if "".join(broken.groups()).lower() in vocabulary else "-".join(broken.groups())

    for run in split_when(lines, are_apart):
        yield re.sub(r"\b([^\W\d]+)-\n(\w+)", mended, "\n".join(map(text_of, run))).replace("\n", " ")


def _has_amount(line: Line) -> bool:
    return any(is_amount(cell.text) for cell in line[1:] or line)


def _values_edge(rows: Sequence[Line]) -> float:
    """Where the first column after the labels starts."""
    return min(row[1].left for row in [row for row in rows if _has_amount(row)] or rows)


def _grid_of(lines: Sequence[Line]) -> list[Cells]:
    """Its header as one row, with blanks if it has none; then its body."""
    rows = [line for line in lines if len(line) > 1]
    labels, first = _labels(lines, rows), next(filter(_has_amount, rows), None)
    values = [line[bool(label) :] for line, label in zip(lines, labels, strict=True)]
    above = values[: lines.index(first) if first else lines.index(rows[0]) + 1]
    height = max((number for number, cells in enumerate(above, start=1) if cells), default=0)
    columns = _columns([cells for cells in values[height:] if not first or _has_amount(cells)] or values)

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
    edge, margin, widest = _values_edge(rows), min(row[0].left for row in rows), max(map(len, rows))

    def is_label(line: Line) -> bool:
        cell = line[0]
        if len(line) == widest or (len(line) > 1 and _has_amount(line)):
            return cell.right < edge if is_figure(cell.text) else cell.centre < edge
        return cell.centre < edge and cell.left - margin < max(edge - cell.right, _INDENT * cell.size)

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


def _placed(cells: Line, columns: Sequence[Span]) -> Cells:
    if len(cells) == len(columns):
        return [cell.text for cell in cells]
    row = [""] * len(columns)
    for cell in cells:
        place = max(range(len(columns)), key=lambda place: _overlap(cell, columns[place]))
        row[place] = f"{row[place]} {cell.text}".strip()
    return row


def _headings(cells: Line, columns: Sequence[Span]) -> Cells:
    """A heading over several columns stands in each."""
    if cells and len(cells) < len(columns) and _are_centred(cells, columns):
        return [cell.text for cell in cells for _ in range(len(columns) // len(cells))]
    covering = (next((cell.text for cell in cells if _overlap(cell, column) > 0), "") for column in columns)
    return [own or wider for own, wider in zip(_placed(cells, columns), covering, strict=True)]


def _are_centred(cells: Line, columns: Sequence[Span]) -> bool:
    """Whether each is over the middle of an equal share of the columns."""
    if len(columns) % len(cells):
        return False
    shares = zip(cells, sliced(columns, len(columns) // len(cells)), strict=True)
    return all(fmean(own[0]) < cell.centre < fmean(own[-1]) - cell.size for cell, own in shares)


def _stacked(upper: Cells, lower: Cells) -> Cells:
    return [f"{above} {below}".strip() for above, below in zip(upper, lower, strict=True)]


def _unwrapped(rows: Sequence[Cells], lines: Sequence[Line]) -> list[Cells]:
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


def _has_figure(row: Cells) -> bool:
    return any(map(is_figure, row[1:]))


def _can_join(upper: Cells, lower: Cells) -> bool:
    """Without mixing the figures of two rows, or putting words into a figure's cell."""
    clashes = any(a and b and (is_figure(a) or is_figure(b)) for a, b in zip(upper[1:], lower[1:], strict=True))
    return not clashes and not (_has_figure(upper) and _has_figure(lower))


def _continues(row: Cells, above: Cells) -> bool:
    if not row[0]:
        return not above[0].endswith(":")
    is_titled = row[0].endswith(":") or above[0].endswith(":")
    runs_on = row[0][0].islower() or bool(_UNFINISHED.search(above[0]))
    return runs_on and not is_titled and not (any(row[1:]) and any(above[1:]))
