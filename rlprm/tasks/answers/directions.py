"""Words that give a number its sign."""

import re

FALL = (
    r"(?:decreas(?:e[sd]?|ing)|declin(?:e[sd]?|ing)|drop(?:s|ped|ping)?|fell|fall(?:s|en|ing)?|reduc(?:tions?|e[sd]?)"
    r"|shr[aiu]nk|sank|slid|slipped|slump(?:ed)?|dip(?:ped)?|plunged|plummeted|tumbled|contraction"
    r"|(?:contracted|cut)(?=\sby|\s[#])|lower(?:ed)?)"
)
RISE = r"(?:increas(?:e[sd]?|ing)|rose|rise[sn]?|grew|grow(?:s|n|th)?|higher)"
LOSS = r"(?:loss(?:es)?|lost|loses?|deficits?|shortfalls?|outflows?)"
GAIN = r"(?:gain(?:s|ed)?|profits?|income|earnings|surplus|inflows?)"

_WENT = r"(?:\b(?:is|was|are|were|went|gone) |^|# )"  # "wrote down" and "add up" are no movements
_FALL, _RISE = (
    re.compile(rf"\b{FALL}\b|{_WENT}down\b|# (?:less|fewer|smaller|below)\b", re.I),
    re.compile(rf"\b{RISE}\b|{_WENT}up\b", re.I),
)
_LOSS, _GAIN = re.compile(rf"\b{LOSS}\b", re.I), re.compile(rf"\b{GAIN}\b", re.I)
# A cause or a circumstance has its own direction, and "20 drops" is a count.
_ASIDE = re.compile(
    r"\b(?:after|despite|following|before|without|excluding|(?:due|owing|thanks) to|driven by|as a result of)"
    r" (?:[^,#]*(?=,|$)|(?:\w+ ){0,2}\w+)|(?<=# )(?:drops|falls|losses)\b",
    re.I,
)
_LEVEL = re.compile(r"\b(?:to|at|from) (?:about |approximately |roughly )?#", re.I)


def has_direction(text: str) -> bool:
    return any(words.search(text) for words in (_FALL, _RISE, _LOSS))


def sign_in(prose: str, *, of_fall: bool, of_loss: bool) -> int:
    """The sign that a sentence gives its number, "#". A fall or a loss is positive if its size is asked for."""
    prose = _ASIDE.sub("", prose)
    if re.search(r"\bnegative\b", prose, re.I):
        return -1
    falls, rises = _FALL.search(prose), _RISE.search(prose)
    # In "fell to #" the number is a level, and in "the loss rose by #" the movement is what is measured.
    if (falls or rises) and not _LEVEL.search(prose):
        return 1 if bool(falls) == of_fall else -1
    if _LOSS.search(prose):
        return 1 if of_loss or of_fall else -1
    return -1 if of_loss and _GAIN.search(prose) else 1
