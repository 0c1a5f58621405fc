"""Cutting a document's text into passages that can each be read alone."""

import re
import textwrap
from collections.abc import Iterator

from rlprm.knowledge.reports import sentences_of, split_paragraphs
from rlprm.knowledge.tables import is_table_line

CHUNK_CHARACTERS = 600

_HEADING = re.compile(r"#{1,6}\s+(.*\S)")
_UNDERLINED = re.compile(r"^(\w[^\n|]{0,200})\n(?:={3,}|-{3,})[ \t]*$", re.MULTILINE)


def chunk(text: str, title: str = "") -> Iterator[str]:
    """Each is its section's heading, then a paragraph, a table row, or whole sentences of a long paragraph."""
    heading = title
    for kind, lines in _blocks(_UNDERLINED.sub(r"# \1", text)):
        if kind == "heading":
            heading = lines[0]
            continue
        if kind == "table":
            pieces = [row.text for row in split_paragraphs("\n".join(lines))] or [" ".join(lines)]
        else:
            pieces = list(_packed(" ".join(" ".join(lines).split())))
        yield from (titled(heading, piece) for piece in pieces)


def titled(title: str, text: str) -> str:
    return text if text.casefold().startswith(title.casefold()) else f"{title}: {text}"


def _blocks(text: str) -> Iterator[tuple[str, list[str]]]:
    """Runs of lines of one kind. A heading with nothing under it is passed on as prose, so that no text is lost."""
    blocks: list[tuple[str, list[str]]] = []
    previous = "blank"
    for line in map(str.strip, text.split("\n")):
        heading = _HEADING.fullmatch(line)
        kind = "heading" if heading else "table" if is_table_line(line) else "prose" if line else "blank"
        if kind == previous and kind in ("table", "prose"):
            blocks[-1][1].append(line)
        elif kind != "blank":
            blocks.append((kind, [heading[1].rstrip("# ") if heading else line]))
        previous = kind
    for (kind, lines), (following, under) in zip(blocks, [*blocks[1:], ("end", [])], strict=False):
        if kind == "heading" and following == "heading":
            under[0] = f"{under[0]}: {lines[0]}"  # the narrower one leads, since retrieval favours a leading heading
        else:
            yield from (
                [("heading", [""]), ("prose", lines)] if (kind, following) == ("heading", "end") else [(kind, lines)]
            )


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
