"""Where the steps of a worked answer end, in plain text, Markdown or LaTeX."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal

Boundary = Literal["line", "blank_line", "numbered"]

# A step may end where a match ends.
_BOUNDARIES = {
    "line": re.compile(r"\n(?:[^\S\n]*\n)*"),
    "blank_line": re.compile(r"\n(?:[^\S\n]*\n)+"),
    "numbered": re.compile(r"\n(?=[ \t#*]*Step \d)", re.IGNORECASE),
}
_DELIMITERS = {
    r"\$\$": r"\$\$",
    r"\\\[": r"\\\]",
    r"\\begin\{(?P<name>[\w*]+)\}": r"\\end\{(?P=name)\}",
    "```": "```",
    "~~~": "~~~",
}
_OPENING = re.compile(rf"\s*(?:{'|'.join(_DELIMITERS)})")
_DISPLAY = re.compile("|".join(f"{start}.*?{end}" for start, end in _DELIMITERS.items()), re.DOTALL)
_DISPLAY_SO_FAR = re.compile("|".join(rf"{start}.*?(?:{end}|\Z)" for start, end in _DELIMITERS.items()), re.DOTALL)
_NAMED_MARKUP = re.compile(
    r"</?[a-z_]+ ?/?>|\\(?:begin|end)\{[\w*]+\}|\\hline|^\s*(?:```|~~~)[a-z]+\s*$|^[ #*]*Step \d+[ .:*]*$", re.MULTILINE
)


def has_words(text: str) -> bool:
    """Whether a letter or a digit is left without the markup."""
    return any(map(str.isalnum, _NAMED_MARKUP.sub("", text)))


def step_ends(text: str, split: Boundary = "line", finished: bool = True) -> Iterator[int]:
    """The boundaries that end a step. In a text that is not `finished`, a display that is still open goes on."""
    displays = [found.span() for found in (_DISPLAY if finished else _DISPLAY_SO_FAR).finditer(text)]
    start = 0
    for boundary in _BOUNDARIES[split].finditer(text):
        step, is_inside = text[start : boundary.end()], any(a <= boundary.start() < b for a, b in displays)
        if has_words(step) and not is_inside and not introduces(step, text[boundary.end() :]):
            yield (start := boundary.end())


def introduces(step: str, following: str) -> bool:
    """Whether a displayed formula or a code block follows a sentence. One that follows another stands alone."""
    if not _OPENING.match(following):
        return False
    return has_words(step[max((found.end() for found in _DISPLAY.finditer(step)), default=0) :])


def split_steps(text: str) -> list[str]:
    """A step a line, but for displays and bare markup, which stay with the words beside them."""
    ends = [end for end in step_ends(text) if has_words(text[end:])]
    return [text[start:end].strip() for start, end in pairwise([0, *ends, len(text)])] if text.strip() else []
