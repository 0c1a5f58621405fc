"""Cutting a document's text into passages that can each be read alone."""

import re
import textwrap
from collections.abc import Iterator
from itertools import groupby

from rlprm.knowledge.reports import sentences_of, split_paragraphs
from rlprm.knowledge.tables import is_table_line

CHUNK_CHARACTERS = 600

_HEADING = re.compile(r"(#{1,6})\s+(.*\S)")
_UNDERLINED = re.compile(r"^(\w[^\n|]{0,200})\n([=-])\2{2,}[ \t]*$", re.MULTILINE)


def chunk(text: str, title: str = "") -> Iterator[str]:
    """Each is its sections' headings, then a paragraph, a table row, or whole sentences of a long paragraph."""
    headings = {0: title}
    blocks = list(_blocks(_UNDERLINED.sub(lambda match: f"{'#' * (1 + (match[2] == '-'))} {match[1]}", text)))
    for lines, following in zip(blocks, [*blocks[1:], ["# end"]], strict=False):
        if heading := _HEADING.fullmatch(lines[0]):
            level, under = len(heading[1]), _HEADING.fullmatch(following[0])
            headings = {above: own for above, own in headings.items() if above < level} | {
                level: heading[2].rstrip("# ")
            }
            pieces = [""] if under and len(under[1]) <= level else []  # a heading with nothing under it is not lost
        elif is_table_line(lines[0]):
            pieces = [row.text for row in split_paragraphs("\n".join(lines))] or [" ".join(lines)]
        else:
            pieces = list(_packed(" ".join(" ".join(lines).split())))
        # The narrowest leads, since retrieval favours a leading heading.
        lead = ": ".join(dict.fromkeys(filter(None, reversed(headings.values()))))
        yield from filter(None, (titled(lead, piece) if piece else lead for piece in pieces))


def titled(title: str, text: str) -> str:
    return text if text.casefold().startswith(title.casefold()) else f"{title}: {text}"


def _blocks(text: str) -> Iterator[list[str]]:
    """The lines of each heading, table and paragraph."""

    def kind(numbered: tuple[int, str]) -> object:
        number, line = numbered
        return number if _HEADING.fullmatch(line) else line and ("table" if is_table_line(line) else "prose")

    for name, run in groupby(enumerate(map(str.strip, text.split("\n"))), kind):
        if name != "":
            yield [line for _, line in run]


def _packed(paragraph: str) -> Iterator[str]:
    piece = ""
    for sentence in sentences_of(paragraph):
        is_short = len(sentence) <= CHUNK_CHARACTERS
        for part in [sentence] if is_short else textwrap.wrap(sentence, CHUNK_CHARACTERS, break_on_hyphens=False):
            if piece and len(piece) + len(part) >= CHUNK_CHARACTERS:
                yield piece
                piece = ""
            piece = f"{piece} {part}".lstrip()
    if piece:
        yield piece
