"""Reads which option, or which of yes, no and maybe, an answer picks."""

import re
from collections.abc import Mapping

from rlprm.tasks.answers.hedging import has_second_thought, is_hedged, without_explanation
from rlprm.tasks.answers.markup import plain
from rlprm.tasks.answers.spans import readings, words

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
    return (
        None
        if _offers_another(statement, letter, options) or _endorses_another(explanation, letter, options)
        else letter
    )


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
