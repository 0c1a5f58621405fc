"""Compares answers in words: spans of text, sets of spans, options, and yes or no."""

import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from rlprm.arithmetic import THOUSANDS_COMMA
from rlprm.tasks.answers.extraction import has_second_thought, is_hedged, without_explanation
from rlprm.tasks.answers.quantities import SCALE_WORDS, parse_quantity
from rlprm.tasks.answers.wording import Asked, plain

# Punctuation is dropped, except where it carries meaning: "-1.5%", "CD4+", "Rh-", "< 5", "↑".
_TOKEN = re.compile(r"(?:(?<![\w%])-)?\d+(?:\.\d+)?|[^\W\d_]+|(?<=\w)-(?![\w ])|[%+<>≤≥↑↓€£¥]")
# A closing "a" is a name, as in "vitamin A".
_ARTICLE = re.compile(r"\b(?:the|an)\b|^a(?= )|(?<= )a(?= [a-z$\d])")
_LEADING_PREPOSITION = re.compile(r"^(?:in|on|at|during) ")
_COPULA = re.compile(r" (?:is|are|was|were):? ")
_SEPARATOR = re.compile(r";|(?<!\d),|,(?!\d{3}\b)|(?:^| )and | & ", re.I)
_RESPECTIVELY = re.compile(r",? \(?(?:respectively|resp|in that order)\b\)?", re.I)
_LAST_SCALE = re.compile(rf" (?:{'|'.join(SCALE_WORDS)})$", re.I)

VERDICTS = {"yes": "yes", "true": "yes", "no": "no", "false": "no", "maybe": "maybe"}

_VERDICT = re.compile(rf"\b({'|'.join(VERDICTS)})(?=$| ?[^\w ]| (?:or|and|because|since|{'|'.join(VERDICTS)})\b)", re.I)
_LONE_LETTER = re.compile(r"(?:option |choice )?[(\[]?([A-Z])[)\]]?", re.I)
_LABELLED_LETTER = re.compile(r"(?i:option |choice )?[(\[]?([A-Z])(?:[)\]][.:]?|[.:]| -|(?= \())(?: |(?<=[:)]))(.+)")
# A capital letter names an option only in these settings; in "hepatitis B" it does not.
_NAMED_LETTER = re.compile(
    r"\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b"
    r"|(?:\b(?i:option|choice|is|be|choose|pick|select|with|or|and|but|possibly|maybe|perhaps) |[,/] ?|^)"
    r"([A-Z])(?=$|[,.:;)/]| (?:is|or|and|though|instead)\b)"
    r"|(?<= )([A-Z])[.:)](?= )"
)
_ENDORSEMENT = re.compile(
    r"\b(?:is|are|be|seems?) (?:also |equally )?(?:correct|right|possible|plausible|valid|acceptable|the answer)\b"
    r"|\balso works\b|\b(?:too|as well)$"
)
_LIST_ITEM = re.compile(r"(?<![Oo]ption) \(?[A-J][.:)] ")
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])  # HotpotQA gives these no partial credit


def words(text: str) -> list[str]:
    """What remains of plain text without case, articles and punctuation."""
    text = THOUSANDS_COMMA.sub("", _RESPECTIVELY.sub("", text.casefold())).replace("&", " and ")
    return _TOKEN.findall(_ARTICLE.sub("", _LEADING_PREPOSITION.sub("", text)))


def states_span(answer: str, gold: str) -> bool:
    """Whether the answer is the gold text. Containing it is not enough, or quoting the whole report would win."""
    expected = words(gold)
    return expected in map(words, readings(answer)) if expected else answer == gold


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


def gold_letter(gold: str, options: Mapping[str, str]) -> str | None:
    """The option that a gold answer names by letter or by text; without options, a lone capital from A to J."""
    if not options:
        return gold if re.fullmatch("[A-J]", gold) else None
    return gold if gold in options else chosen_letter(gold, options)


def chosen_letter(answer: str, options: Mapping[str, str]) -> str | None:
    """The one option that the answer picks, by letter, by text or by both."""
    by_capital = {letter.upper(): letter for letter in options}
    lone = _LONE_LETTER.fullmatch(answer)
    if lone and (not options or lone[1].upper() in by_capital):
        return by_capital.get(lone[1].upper(), lone[1].upper())
    if by_text := _options_with_text(answer, options):
        return by_text[0] if len(by_text) == 1 and not _endorses_another(answer, by_text[0], options) else None

    if labelled := _LABELLED_LETTER.fullmatch(answer):
        letter, label = by_capital.get(labelled[1], labelled[1]), labelled[2]
        if _endorses_another(label, letter, options):
            return None
        if by_text := _options_with_text(label, options):
            return letter if letter in by_text else None
        return letter if _stands_by(letter, label, options) else None

    statement = without_explanation(answer)
    letters = _named_letters(statement)
    if len(letters) != 1 or is_hedged(statement):
        return None
    capital = letters.pop()
    letter = by_capital.get(capital, capital)
    explanation = answer.removeprefix(statement)
    wavers = _offers_another(statement, letter, options) or _endorses_another(explanation, letter, options)
    return None if wavers else letter


def chosen_verdict(answer: str) -> str | None:
    """The verdict that opens the answer, unless another follows it."""
    verdicts = {VERDICTS[word.lower()] for word in _VERDICT.findall(answer)}
    reopened = re.match(r"\w+\W+(?:or|maybe|perhaps)\b", answer, re.I)
    return verdicts.pop() if _VERDICT.match(answer) and len(verdicts) == 1 and not reopened else None


def _options_with_text(answer: str, options: Mapping[str, str]) -> list[str]:
    texts = {letter: plain(text) for letter, text in options.items()}
    # Options can differ in nothing but case or punctuation, so an exact copy comes first.
    if exact := [letter for letter, text in texts.items() if text == answer]:
        return exact
    said = [words(reading) for reading in readings(answer)]
    return [letter for letter, text in texts.items() if (expected := words(text)) and expected in said]


def _named_letters(text: str) -> set[str]:
    return {"".join(groups) for groups in _NAMED_LETTER.findall(text)}


def _stands_by(letter: str, label: str, options: Mapping[str, str]) -> bool:
    """After a letter, a sentence may discuss other options. A label or a list that names them is a hedge."""
    first = without_explanation(label)
    if _LIST_ITEM.search(label, 0, len(first) + 2):
        return False
    if not _offers_another(first, letter, options):
        return True
    own_words = set(words(first)).difference(*map(words, options.values()), ["option", "or", "and"])
    is_sentence = sum(len(word) > 1 for word in own_words) >= 2
    return is_sentence and not has_second_thought(label) and not re.match(r"\S+(?: \S+)? or ", first)


def _endorses_another(text: str, letter: str, options: Mapping[str, str]) -> bool:
    clauses = re.split(r"[.;,] |\b(?:[Bb]ut|because|while) ", text)
    return any(_ENDORSEMENT.search(clause) and _offers_another(clause, letter, options) for clause in clauses)


def _offers_another(text: str, letter: str, options: Mapping[str, str]) -> bool:
    if _named_letters(text) - {letter.upper()} or re.match(r"(?:or|maybe|perhaps)\b", text, re.I):
        return True
    phrases = {key: f" {' '.join(words(plain(option)))} " for key, option in options.items()}
    rest = f" {' '.join(words(text))} ".replace(phrases.pop(letter, " "), " ")
    return any(phrase.strip() and phrase in rest for phrase in phrases.values())


def overlap(answer: str | None, golds: Sequence[str]) -> dict[str, float]:
    """Exact match and word F1, as in SQuAD, HotpotQA and MuSiQue, against the gold answer or alias that suits best."""
    found = _squad_words(answer or "")
    return {
        "exact_match": float(answer is not None and found in map(_squad_words, golds)),
        "f1": max(_f1(found, _squad_words(gold)) for gold in golds),
    }


def _f1(found: list[str], gold: list[str]) -> float:
    if found != gold and (found in _ALL_OR_NOTHING or gold in _ALL_OR_NOTHING):
        return 0.0
    return 2 * (Counter(found) & Counter(gold)).total() / max(len(found) + len(gold), 1)


def _squad_words(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()
