"""Compares pieces of text, alone and in sets."""

import re
from collections.abc import Callable, Sequence

from rlprm.tasks.answers.hedging import is_hedged, without_explanation
from rlprm.tasks.answers.quantities import SCALE_WORDS, parse_quantity
from rlprm.tasks.answers.questions import Asked

# Punctuation is dropped, except where it carries meaning: "-1.5%", "CD4+", "Rh-", "< 5", "↑".
_TOKEN = re.compile(r"(?:(?<![\w%])-)?\d+(?:\.\d+)?|[^\W\d_]+|(?<=\w)-(?![\w ])|[%+<>≤≥↑↓€£¥]")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}\b)")
# A closing "a" is a name, as in "vitamin A".
_ARTICLE = re.compile(r"\b(?:the|an)\b|^a(?= )|(?<= )a(?= [a-z$\d])")
_LEADING_PREPOSITION = re.compile(r"^(?:in|on|at|during) ")
_COPULA = re.compile(r" (?:is|are|was|were):? ")
_SEPARATOR = re.compile(r";|(?<!\d),|,(?!\d{3}\b)|(?:^| )and | & ", re.I)
_RESPECTIVELY = re.compile(r",? \(?(?:respectively|resp|in that order)\b\)?", re.I)
_LAST_SCALE = re.compile(rf" (?:{'|'.join(SCALE_WORDS)})$", re.I)


def words(text: str) -> list[str]:
    """What remains of plain text without case, articles and punctuation."""
    text = _THOUSANDS_SEPARATOR.sub("", _RESPECTIVELY.sub("", text.casefold())).replace("&", " and ")
    return _TOKEN.findall(_ARTICLE.sub("", _LEADING_PREPOSITION.sub("", text)))


def states_span(answer: str, gold: str) -> bool:
    """Whether the answer is the gold text. Containing it is not enough, or quoting the whole report would win."""
    expected = words(gold)
    if not expected:
        return answer == gold
    return any(words(reading) == expected for reading in readings(answer))


def holds_span(text: str, span: str) -> bool:
    """Whether the span's words stand in the text, in a row."""
    return bool(wanted := words(span)) and f" {' '.join(wanted)} " in f" {' '.join(words(text))} "


def states_spans(answer: str, golds: Sequence[str], matches: Callable[[str, str], bool], asked: Asked) -> bool:
    """Whether the answer lists every gold span and nothing else."""
    wanted = [*map(_split, golds)]
    in_order = asked.in_order or _RESPECTIVELY.search(answer) is not None
    if not in_order:  # Longest first, so that "Cash" does not take the start of "Cash and equivalents".
        wanted.sort(key=len, reverse=True)
    return any(
        _covers(pieces, wanted, matches, in_order) or _covers(_share_scale(pieces), wanted, matches, in_order)
        for pieces in (_by_year(_split(reading), asked.years) for reading in readings(answer))
    )


def readings(answer: str) -> list[str]:
    """The answer with and without its explanation and, if it is a sentence such as "The auditor is X", its X."""
    found: list[str] = []
    for statement in dict.fromkeys([answer, without_explanation(answer)]):
        subject, *complement = _COPULA.split(statement, maxsplit=1)
        found += [statement] if is_hedged(subject) else [statement, *complement]
    return found


def _split(text: str) -> list[str]:
    return [piece.strip() for piece in _SEPARATOR.split(_RESPECTIVELY.sub("", text)) if piece.strip()]


def _by_year(pieces: list[str], years: Sequence[str]) -> list[str]:
    """Values that name their years, as "15 in 2019" does, are put in the order that the question has them in."""
    dated = [[piece for piece in pieces if year in piece and piece != year] for year in years]
    ordered = [own[0] for own in dated if len(own) == 1]
    return ordered if sorted(ordered) == sorted(pieces) else pieces


def _share_scale(pieces: list[str]) -> list[str]:
    """Reads "5 and 6 million" as 5 million and 6 million."""
    scale = _LAST_SCALE.search(pieces[-1]) if pieces else None
    if scale and all((quantity := parse_quantity(piece)) and quantity.scale == 1 for piece in pieces[:-1]):
        return [piece + scale[0] for piece in pieces[:-1]] + pieces[-1:]
    return pieces


def _covers(pieces: list[str], wanted: list[list[str]], matches: Callable[[str, str], bool], in_order: bool) -> bool:
    """A span that holds separators of its own must appear as consecutive pieces."""
    if len(pieces) != sum(map(len, wanted)):
        return False
    unused = list(pieces)
    for span in wanted:
        for start in range(1 if in_order else len(unused) - len(span) + 1):
            if all(map(matches, unused[start:], span)):
                del unused[start : start + len(span)]
                break
        else:
            return False
    return True
