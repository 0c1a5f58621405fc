"""Finds the places where a response states its final answer."""

import re
from collections.abc import Iterator

from rlprm.tasks.answers.markup import plain, trim
from rlprm.tasks.answers.quantities import SCALE_WORDS, parse_quantity

MAX_ANSWER_LENGTH = 2000
"""Longer text is not an answer. This bounds the cost of all that follows extraction."""
MAX_STATEMENTS = 8
"""A response may word its answer in this many ways; more is guessing."""

# The rest of the line, or else the next line or bulleted list; and any lines that go on with "or".
_CONTENT = r"(?:\s*+(?P<list>(?:[-*•] .*+\n?)++)|\s*+(?P<line>.*+(?:\n\s*+(?i:or)\b.*+)*+))"
_ANSWER_LABEL = re.compile(rf"(?:^[ #*>-]{{0,8}}(?i:answer)|\bAnswer|\b(?i:final answer))\**+ ?:\**+{_CONTENT}", re.M)
_ANSWER_PHRASE = re.compile(rf"\banswer(?: is\b:?|:){_CONTENT}", re.I)
_LEADING_MARKER = re.compile(r"^(?:the )?(?:final |correct )?answer(?: is\b:?|:) ", re.I)
_MARKER_WITHIN_LINE = re.compile(r"(?<=[.,;!]) (?=(?:so )?(?:the )?(?:final |correct )?answer(?: is\b|:))", re.I)
_SHORT_LABEL = re.compile(r"(?:(?<!#)####|^(?P<letter>A):)(?P<line>.*)", re.M)
_OPTION_LIST = re.compile(r"^B:", re.M)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]")
# What follows a box can change its meaning.
_BOX_SEQUEL = re.compile(rf"\$?(?:\\\))?( ?\\?%| (?:{'|'.join(SCALE_WORDS)})\b|,? or\b.{{0,40}})")
_LETTER = re.compile(r"\(?[A-J]\)?")
_STEP = re.compile(r"(?i:step) ?\d|\d+[.)] [A-Z][a-z]")


def after_thinking(response: str) -> str:
    """The part of a response that may hold its answer: none of it while a think block is open."""
    reply = response.rpartition("</think>")[2]
    return "" if "<think>" in reply else reply.strip()


def stated_answers(reply: str, *, multiple_choice: bool = False) -> list[str]:
    """Every distinct answer that the reply commits to."""
    tagged = list(_tagged(reply))
    # A marker's content runs to the end of its line, so the next marker needs a line of its own.
    reply = _MARKER_WITHIN_LINE.sub("\n", reply.replace("<answer>", "").replace("</answer>", "\n"))
    firm = [*map(_content, _ANSWER_LABEL.finditer(reply)), *tagged, *_boxed(reply)]
    # These markers also occur in prose, headings and lists of options. They count when they
    # introduce a bare number or letter, or when the reply has nothing firmer.
    loose = [*map(_content, _ANSWER_PHRASE.finditer(reply)), *_short_labelled(reply, multiple_choice)]
    answers = _tidy(firm) or _tidy(loose[-1:])
    return list(dict.fromkeys([*answers, *filter(_is_bare, _tidy(loose))]))


def unmarked_answer(reply: str) -> str | None:
    """The reply itself, when it is one line and not the start of a derivation."""
    if "\n" in reply or len(reply) > MAX_ANSWER_LENGTH or _STEP.match(reply):
        return None
    return trim(reply) or None


def _content(marker: re.Match[str]) -> str:
    if marker["list"]:
        return "; ".join(item[2:] for item in marker["list"].splitlines())
    return marker["line"]


def _tagged(reply: str) -> Iterator[str]:
    for piece in reply.split("<answer>")[1:]:
        content, closed, _ = piece.partition("</answer>")
        if closed:
            yield content


def _short_labelled(reply: str, multiple_choice: bool) -> Iterator[str]:
    lists_options = _OPTION_LIST.search(reply) is not None
    for marker in _SHORT_LABEL.finditer(reply):
        content = marker["line"].strip()
        if marker["letter"] and (lists_options or (multiple_choice and not _LETTER.fullmatch(content))):
            continue
        if marker.end() == len(reply) or (_is_bare(content) and not _STEP.match(content)):
            yield content


def _boxes(text: str) -> Iterator[tuple[int, str, int]]:
    """The start, content and end of each outermost box."""
    end = 0
    while box := _BOX.search(text, end):
        depth = 1
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                end = brace.end()
                yield box.start(), text[box.end() : brace.start()], end
                break
        else:
            return


def _boxed(reply: str) -> Iterator[str]:
    for _, content, end in _boxes(reply):
        sequel = _BOX_SEQUEL.match(reply, end)
        yield content + (sequel[1] if sequel else "")


def _unbox(text: str) -> str:
    pieces, position = [], 0
    for start, content, end in _boxes(text):
        pieces += [text[position:start], content]
        position = end
    return "".join(pieces) + text[position:]


def _tidy(contents: list[str]) -> list[str]:
    # Overlong content stays as it is, so that it spoils the response instead of being overlooked.
    tidied = (
        content if len(content) > MAX_ANSWER_LENGTH else _LEADING_MARKER.sub("", trim(_unbox(content)))
        for content in dict.fromkeys(contents)
    )
    return [answer for answer in tidied if answer]


def _is_bare(answer: str) -> bool:
    if len(answer) > MAX_ANSWER_LENGTH:
        return False
    text = plain(answer)
    return _LETTER.fullmatch(text) is not None or parse_quantity(text) is not None
