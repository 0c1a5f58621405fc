"""Reads the text around a number: its markup, the words that give it a sign, and what the question asks for."""

import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{NON-BREAKING HYPHEN}", "-")
    | {"\N{MULTIPLICATION SIGN}": "x", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | {"\N{GREEK SMALL LETTER MU}": "\N{MICRO SIGN}"}
    | {chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # full-width forms
)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ]+")
_SUBSCRIPT = re.compile("[₀-₉]")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]|\\d+\N{FRACTION SLASH}\\d+")
_THIN_SEPARATOR = re.compile("(?<=\\d)[\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}\N{NO-BREAK SPACE}](?=\\d{3}\\b)")
# A dollar sign before a digit opens an amount, so it never closes maths.
_MATH_DELIMITERS = re.compile(r"(?<![\\\w])\$\$?([^$]*[^$\s\\])\$\$?(?!\d)|^\$\$?([^$]+)\$\$?$")
_BRACKET_DELIMITERS = re.compile(r"(?<!\\)\\[()\[\]]")
# With the ticks and cheers that chat models add.
_EMPHASIS = re.compile(
    r"(?<![\w)])\*\*|\*\*(?![\w(])|`|[\u2705\u2713\u2714\ufe0f\U0001f389\U0001f3af\U0001f44d\U0001f60a]"
)
_LATEX_TO_TEXT = {
    r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}": r" \1",
    r"\\[dt]?frac\{(-?[\d.]+)\}\{([\d.]+)\}": r" \1/\2",
    r"\\[dt]?frac(\d)(\d)": r" \1/\2",
    r"\^\{?\\circ\}? ?": "\N{DEGREE SIGN}",
    r"\^\{(-?\d+)\}": r"^\1",
    r"\{,\}": ",",
    r"(?<=\d)\\,(?=\d{3})|\\!|\\left|\\right": "",
    r"\\[,;: ]": " ",
    r"\\([$%&])": r"\1",
    r"\\times|\\cdot": "x",
    r"\\approx": "\N{ALMOST EQUAL TO}",
}

FALL = (
    r"(?:decreas(?:e[sd]?|ing)|declin(?:e[sd]?|ing)|drop(?:s|ped|ping)?|fell|fall(?:s|en|ing)?|reduc(?:tions?|e[sd]?)"
    r"|shr[aiu]nk|sank|slid|slipped|slump(?:ed)?|dip(?:ped)?|plunged|plummeted|tumbled|contraction"
    r"|(?:contracted|cut)(?=\sby|\s[#])|lower(?:ed)?)"
)
RISE = r"(?:increas(?:e[sd]?|ing)|rose|rise[sn]?|grew|grow(?:s|n|th)?|higher)"
LOSS = r"(?:loss(?:es)?|lost|loses?|deficits?|shortfalls?|outflows?)"
GAIN = r"(?:gain(?:s|ed)?|profits?|income|earnings|surplus|inflows?)"

_WENT = r"(?:\b(?:is|was|are|were|went|gone) |^|# )"  # "wrote down" and "add up" are no movements
_FALL = re.compile(rf"\b{FALL}\b|{_WENT}down\b|# (?:less|fewer|smaller|below)\b", re.I)
_RISE = re.compile(rf"\b{RISE}\b|{_WENT}up\b", re.I)
_LOSS, _GAIN = re.compile(rf"\b{LOSS}\b", re.I), re.compile(rf"\b{GAIN}\b", re.I)
# A cause or a circumstance has its own direction, and "20 drops" is a count.
_ASIDE = re.compile(
    r"\b(?:after|despite|following|before|without|excluding|(?:due|owing|thanks) to|driven by|as a result of)"
    r" (?:[^,#]*(?=,|$)|(?:\w+ ){0,2}\w+)|(?<=# )(?:drops|falls|losses)\b",
    re.I,
)
_LEVEL = re.compile(r"\b(?:to|at|from) (?:about |approximately |roughly )?#", re.I)

_SENTENCE_END = re.compile(r"(?<=[.?!]) +(?=[A-Z])|\n+")
_ASKS_PERCENTAGE = re.compile(
    r"\b(?:per ?cent|pct)"
    r"|\b(?:payout|expense|loss|combined|efficiency|capital|cet ?1|tier 1) ratio"
    r"|^(?!.*\b(?:ratio|times|how many)\b).*(?:%|\b(?:chance|likel|probab|(?:rate|margin|yield|return)s?\b"
    r"|(?:grow(?:th)?|(?<!per[ -])share(?![ -](?:price|count|capital|based))|(?:pro)?portion|stake|ownership|inflation"
    r"|churn|occupancy|utili[sz]ation|prevalence|sensitivity|specificity|accuracy|ro[aei]|ro(?:ic|ce)|cagr|irr|wacc)\b))",
    re.I,
)
_ASKS_FALL = re.compile(rf"\b(?:{FALL}|down|less|fewer|below|cheaper|discount|sav(?:e[sd]?|ings?))\b", re.I)
_ASKS_LOSS = re.compile(rf"\b(?:{LOSS}|impairments?|write-?offs?)\b", re.I)
_UP, _DOWN = f"(?:{RISE}|{GAIN}|up|change)", f"(?:{FALL}|{LOSS}|down)"
_OR = r"(?: ?[(/)][ (/)]*| or (?:an? )?)"
# "Increase/(decrease)" and "profit or loss" ask for a signed number.
_EITHER_WAY = re.compile(rf"\b(?:{_UP}{_OR}{_DOWN}|{_DOWN}{_OR}{_UP})\b", re.I)
_IN_ORDER = re.compile(r"\b(?:respective(?:ly)?|in (?:that|this|(?:a|de)scending|chronological) order)\b", re.I)


def trim(text: str) -> str:
    """Drops emphasis, maths delimiters and a closing full stop, and leaves the LaTeX between them intact."""
    text = _EMPHASIS.sub("", " ".join(_THIN_SEPARATOR.sub(",", text).split())).strip("*_ ").removesuffix(".")
    text = _MATH_DELIMITERS.sub(lambda found: found[1] or found[2], text)
    return _BRACKET_DELIMITERS.sub("", text).removesuffix("$$").strip().removesuffix(".")


def as_latex(text: str) -> str:
    """Writes "x²" and "½" as LaTeX does."""
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{_spelled_out(found)}}}", _SUBSCRIPT.sub(_spelled_out, text))
    return _VULGAR_FRACTION.sub(
        lambda found: r"\frac{{{}}}{{{}}}".format(*_spelled_out(found).split("\N{FRACTION SLASH}")), text
    )


def plain(text: str) -> str:
    """The text as it would be typed on a keyboard."""
    text = as_latex(trim(text)).translate(_TYPOGRAPHY)
    if "\\" in text or "{" in text:
        for pattern, replacement in _LATEX_TO_TEXT.items():
            text = re.sub(pattern, replacement, text)
    return " ".join(text.split())


def _spelled_out(found: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", found[0]).translate(_TYPOGRAPHY)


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


@dataclass(frozen=True)
class Asked:
    """What a question asks for."""

    percentage: bool | None = None
    """None if there is no question to tell."""
    fall: bool = False
    """The size of a fall, which is then positive."""
    loss: bool = False
    in_order: bool = False
    years: tuple[str, ...] = ()


@lru_cache(maxsize=4096)
def asked_for(question: str) -> Asked:
    """Reads from the last sentence that asks something, since those before it only set the scene."""
    if not question.strip():
        return Asked()
    sentences = _SENTENCE_END.split(question.strip())
    last = max((index for index, sentence in enumerate(sentences) if sentence.endswith("?")), default=-1)
    request = _EITHER_WAY.sub("", " ".join(sentences[last:]))
    percentage, fall, loss = (bool(words.search(request)) for words in (_ASKS_PERCENTAGE, _ASKS_FALL, _ASKS_LOSS))
    years = tuple(dict.fromkeys(re.findall(r"(?:19|20)\d\d\b", request)))
    return Asked(percentage, fall, loss, bool(_IN_ORDER.search(request)), years)
