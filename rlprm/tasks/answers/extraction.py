"""Finds a response's final answer, with any that it offers beside that one, and cuts off its explanation."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from rlprm.tasks.answers.quantities import SCALE_WORDS, parse_quantity
from rlprm.tasks.answers.wording import FALL, LOSS, has_direction, plain, trim

_MAX_ANSWER_LENGTH = 2000
"""Longer text is not an answer. This bounds the cost of all that follows extraction."""
_MAX_STATEMENTS = 8
"""A response may word its answer in this many ways; more is guessing."""
_MARKERS_READ = 100
"""Only the last ones can matter."""

_DOUBT = r"or|either|maybe|perhaps|possibly|alternatively|unless"
_DENIAL = r"not|never|neither|nor|cannot|except|wrong|incorrect"
_HEDGE = re.compile(rf"\b(?:{_DOUBT}|{_DENIAL})\b|n't\b|\?", re.I)
_OPENING = r"(?:^|[.,;!] |\()[*_ ]*"
_ALTERNATIVE = re.compile(
    rf"(?i:{_OPENING}(?:or|maybe|perhaps|possibly|alternatively|otherwise|another (?:possib\w+|answer))\b)"
    r"|\b(?:could|might|may) (?:also be\b|be(?! [a-z])\b|be (?:option|wrong)\b)",
    re.M,
)
"""Offers another answer beside the one before."""
_CORRECTION = re.compile(
    rf"{_OPENING}(?:but |oh,? )?(?:wait|actually|correction|sorry|oops|no,|hmm+|on second thoughts?|I mean"
    r"|(?<!but )that(?:'s| is| was) (?:wrong|incorrect|a mistake))(?!\w)",
    re.I | re.M,
)
"""Takes back the answer before."""
_EXPLANATION = re.compile(
    r"[.!] (?=[A-Z].*[a-z])|,? (?:because|since)\b|, (?:as|which)\b|; (?:this|that|it|option)\b|, not (?=[A-Z\d])"
)
# Brackets that hold prose or a sum. "(6)" and "(B)" are rival answers instead.
_REMARK = re.compile(r" \((?=[^()]*[a-z][a-z.]|[^()]*[\d)] ?[-+*/x] ?[\d($])((?:[^()]|\([^()]*\))*)\)")
_CHANGES_MEANING = re.compile(rf"\b(?:if|also|negative)\b|^(?:in )?(?:{'|'.join(SCALE_WORDS)})", re.I)

_ANSWER = r"(?i:(?:final |correct )?answer|(?:correct|best) (?:option|choice))"
_LINE_OPENING = r'^(?:[^\w\n"]|_){0,10}(?:(?:Step )?\d+[.:] \**(?=Final)|text(?:bf)?\{)?'
_COLON = r"(?: ?:|\}? ?=(?![=>]))"
_MARKER = re.compile(
    rf"(?P<label>(?:{_LINE_OPENING}{_ANSWER}[*_]*+(?:{_COLON}| ?$)"
    rf"""|(?<!["'])\b(?:Answer|(?i:final answer))\**+{_COLON})"""
    r"(?:[*_]++| ?\})?)"
    rf"""|(?P<phrase>(?<!["'])\b(?i:(?:so )?(?:the )?){_ANSWER}(?i: (?:is|would be)\b:?|:| ?=(?![=>])))"""
    r"|(?P<hashes>(?<!#)####)|(?P<letter>^A:)|(?P<tag><answer>)|(?P<box>\\(?:boxed|fbox) ?\{)",
    re.M,
)
# Past any lines of bare markup or that only lead in: a bulleted list, or a line and those that go on with "or".
_CONTENT = re.compile(
    r"(?:\s*+(?:(?:\$\$|\\\[|\\begin\{\w+\*?\}|```\w*+|-{3,}+|\*\*)[ \t]*+|.*:\**+ *+)\n)*+"
    r"\s*+(?:(?<=\n)> )?(?:(?P<list>(?:[-*•] .*+\n?)++)|(?P<line>.*+(?:\n\s*+(?i:or)\b.*+)*+))"
)
_OPTION_LIST = re.compile(r"^B:", re.M)
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_BRACE = re.compile(r"\\.|[{}]")
# Words beside a box can change its meaning.
_BOX_PRELUDE = re.compile(
    rf"\b((?:{FALL}|{LOSS})(?: from \d+ to \d+)? (?:of|by) )(?:about |approximately )?(?:\\?\$|\\\(|[* ])*$", re.I
)
_BOX_SEQUEL = re.compile(
    rf"\$?(?:\\\))?((?: ?\\?%| (?:{'|'.join(SCALE_WORDS)})\b)?(?: (?:{FALL}|{LOSS})\b)?(?:,? or\b.{{0,40}}|, [\d.]+$)?)"
)
_RULED_OUT = re.compile(r"\b(?:or|not)\W*(?=\\(?:boxed|fbox))")
_DENIED = re.compile(r"\b(?:not|rather than|instead of) (?:\\?\$|\\\(|\*\*)*$")
_EITHER = re.compile(r"\b(?:or|vs|versus)\b(?!.*\b(?:so|then|thus|giv\w+|total)\b)|\}\W*if\b")
_CONDITION = re.compile(r"\bIf [^.\n\d]*\Z")
_FILLER = re.compile(r"(?!\s*=)(?:\([\w ]*\)|\W|\b(?:and then|and|text|quad|\w)\b)*+", re.I)
_LETTER = re.compile(r"\(?[A-J]\)?")
_STEP = re.compile(r"(?i:step) ?\d|\d+[.)] [A-Z][a-z]")
_CONCLUSION = re.compile(r"(?:^|[.\]] )((?:Therefore|Thus|Hence|So)\b(?:[^.=]|\.\d)*+\.)$")
_CONFIRMED = re.compile(r"[.!]\s+(?:yes,? )?(?:(?:that|it)(?:'s| is)? )?(?:yes|correct|right|checks out)\W*$", re.I)
_NUMBER_OR_LETTER = re.compile(r"\d+(?:[.,]\d+)*|\b[A-H]\b(?! [a-z])")


class _Statement(NamedTuple):
    kind: str
    start: int
    end: int
    text: str


def after_thinking(response: str) -> str:
    """The part of a response that may hold its answer: none of it while a think block is open."""
    reply = response.rpartition("</think>")[2].replace("\r\n", "\n")
    return "" if "<think>" in reply else reply.strip()


def final_answers(response: str, question: str = "", *, multiple_choice: bool = False) -> tuple[list[str], bool]:
    """The answers to check, and whether the response marks them as such. None count if too many or too long."""
    reply = after_thinking(response)
    stated = _stated_answers(reply, multiple_choice)
    answers = stated or list(filter(None, [_unmarked_answer(reply, question)]))
    is_sound = len(answers) <= _MAX_STATEMENTS and all(len(answer) <= _MAX_ANSWER_LENGTH for answer in answers)
    return answers if is_sound else [], bool(stated)


def _stated_answers(reply: str, multiple_choice: bool) -> list[str]:
    """The last answer stated, after any that are offered together with it. Each wording is given once."""
    found = [statement for statement in _statements(reply, multiple_choice) if statement.text]
    # These markers also occur in prose and headings. They count when they introduce a bare
    # number or letter, or when the reply has nothing firmer.
    firm = [each for each in found if each.kind in ("label", "tag", "box") or _is_bare(each.text.removesuffix(" or"))]
    statements = firm if firm and not _is_withdrawn(firm[-1], reply) else found[-1:]
    if not statements or _is_withdrawn(statements[-1], reply):
        return []
    standing = [statements.pop()]
    while statements and _offered_together(statements[-1], standing[-1], reply):
        standing.append(statements.pop())
    return list(dict.fromkeys(statement.text for statement in reversed(standing)))


def _unmarked_answer(reply: str, question: str) -> str | None:
    """A closing "Therefore, ...", or a reply of one line that neither starts a derivation nor repeats the question."""
    last_line = reply.rpartition("\n")[2].strip("*")
    if len(last_line) > _MAX_ANSWER_LENGTH:
        return None
    if conclusion := _CONCLUSION.search(last_line):
        return trim(conclusion[1])
    if "\n" in reply or _STEP.match(reply):
        return None
    answer = trim(reply)
    is_echo = len(answer.split()) > 3 and reply.endswith(".") and answer.casefold() in question.casefold()
    return None if is_echo else answer or None


def _statements(reply: str, multiple_choice: bool) -> Iterator[_Statement]:
    lists_options = _OPTION_LIST.search(reply) is not None
    markers = [
        marker
        for marker in deque(_MARKER.finditer(reply), maxlen=_MARKERS_READ)
        if not marker["letter"] or not (lists_options or (multiple_choice and not _is_bare(reply[marker.end() :])))
    ]
    # What follows a label may hold a box, but ends at any other marker.
    labels = [marker.start() for marker in markers if not marker["box"]]
    limits = dict(pairwise([*labels, len(reply)]))
    read_to = 0
    for marker in markers:
        kind, (start, end) = str(marker.lastgroup), marker.span()
        if start < read_to:
            continue
        if kind == "box":
            if (close := _closing_brace(reply, end)) is None:
                return
            text, read_to = _boxed(reply, start, end, close)
            if _DENIED.search(reply, max(start - 20, 0), start):
                continue
        elif kind == "tag":
            if (close := reply.find("</answer>", end)) < 0:
                return
            text, read_to = _MARKER.sub(lambda inner: inner["box"] or "", reply[end:close]), close + len("</answer>")
        else:
            content = _CONTENT.match(reply, end, limits[start])
            assert content
            text = content["line"] or "; ".join(item[2:] for item in (content["list"] or "").splitlines())
            is_heading = kind in ("hashes", "letter") and (content.end() < len(reply) or "\n" in content[0])
            if is_heading and (not _is_bare(text) or _STEP.match(text)):
                continue
            if _BOX.search(text) and not (_is_bare(text) or _RULED_OUT.search(text)):
                continue  # The box says it more exactly than the sentence around it.
            read_to = content.end()
        yield _Statement(kind, start, read_to, _tidy(text))


def _offered_together(earlier: _Statement, later: _Statement, reply: str) -> bool:
    """Whether two answers are alternatives. If not, the earlier was a step on the way, or has been corrected."""
    since = reply[earlier.start : later.start].rstrip()
    last_sentence = re.split(r"[.!] |\n", since)[-1]
    if _ALTERNATIVE.search(last_sentence) or _EITHER.search(last_sentence[-200:]):
        return not re.search(r"\b[Oo]r rather\b", last_sentence)
    if all(_CONDITION.search(reply, max(each.start - 200, 0), each.start) for each in (earlier, later)):
        return not _CORRECTION.search(since)
    is_list = earlier.kind == later.kind or (earlier.kind != "box" and _is_bare(earlier.text))
    return is_list and not _CORRECTION.search(since) and bool(_FILLER.fullmatch(reply, earlier.end, later.start))


def _is_withdrawn(statement: _Statement, reply: str) -> bool:
    """Whether the reply goes on to think again, and ends on another number or letter and not on a confirmation."""
    rest = reply[statement.end :]
    doubt = _CORRECTION.search(rest) or _ALTERNATIVE.search(rest)
    named = _NUMBER_OR_LETTER.findall(rest, doubt.end()) if doubt and not _CONFIRMED.search(rest[-80:]) else []
    return bool(named) and named[-1] not in _NUMBER_OR_LETTER.findall(statement.text)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _boxed(reply: str, start: int, opening: int, close: int) -> tuple[str, int]:
    """A box's content with the words that qualify it, and where it ends."""
    content = reply[opening:close]
    prelude = _BOX_PRELUDE.search(reply, max(start - 80, 0), start)
    sequel = _BOX_SEQUEL.match(reply, close + 1)
    assert sequel
    return (prelude[1] if prelude and _is_bare(content) else "") + content + sequel[1], close + 1


def _tidy(text: str) -> str:
    # Overlong content stays as it is, so that it spoils the response instead of being overlooked.
    if len(text) > _MAX_ANSWER_LENGTH:
        return text
    while (box := _BOX.search(text)) and (close := _closing_brace(text, box.end())):
        text = text[: box.start()] + text[box.end() : close] + text[close + 1 :]
    return trim(text)


def _is_bare(answer: str) -> bool:
    """Whether it is a number or a letter, with at most an explanation."""
    if len(answer) > _MAX_ANSWER_LENGTH or len(_BOX.findall(answer)) > 1:
        return False
    text = without_explanation(plain(_tidy(answer))) if not _BOX.search(answer) else plain(_tidy(answer))
    return _LETTER.fullmatch(text) is not None or parse_quantity(text) is not None


def is_hedged(text: str) -> bool:
    return _HEDGE.search(text) is not None


def has_second_thought(text: str) -> bool:
    return bool(_ALTERNATIVE.search(text) or _CORRECTION.search(text))


def without_explanation(answer: str) -> str:
    """Turns "5, because ..." and "5 (see row 2)" into "5". What qualifies the answer or reopens it is kept."""
    answer = _REMARK.sub(lambda remark: remark[0] if _qualifies(remark[1]) else "", answer)
    start = _EXPLANATION.search(answer)
    if start is None or has_second_thought(rest := answer[start.start() :]) or _only_gives_direction(rest):
        return answer
    return answer[: start.start()]


def _qualifies(remark: str) -> bool:
    remark = re.sub(r"^not (?!sure|certain|really)(?=[a-z]{3})", "", remark)  # "(not annualised)" is no doubt
    if is_hedged(remark) or has_second_thought(remark) or parse_quantity(remark):
        return True
    return bool(_CHANGES_MEANING.search(remark)) or _only_gives_direction(remark)


def _only_gives_direction(remark: str) -> bool:
    """As in "which is a net loss"."""
    is_one_word = re.fullmatch(r"(?:\W*\w+ (?:is|was|represents) )?(?:an? )?(?:net )?\w+", remark)
    return bool(is_one_word) and has_direction(remark)
