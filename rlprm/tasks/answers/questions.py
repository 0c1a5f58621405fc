"""What a question settles about how its answer is read."""

import re
from dataclasses import dataclass
from functools import lru_cache

from rlprm.tasks.answers.directions import FALL, GAIN, LOSS, RISE

_SENTENCE_END = re.compile(r"(?<=[.?!]) +(?=[A-Z])|\n+")
_PERCENTAGE = re.compile(
    r"\b(?:per ?cent|pct)"
    r"|\b(?:payout|expense|loss|combined|efficiency|capital|cet ?1|tier 1) ratio"
    r"|^(?!.*\b(?:ratio|times|how many)\b).*(?:%|\b(?:chance|likel|probab|(?:rate|margin|yield|return)s?\b"
    r"|(?:grow(?:th)?|(?<!per[ -])share(?![ -](?:price|count|capital|based))|(?:pro)?portion|stake|ownership|inflation"
    r"|churn|occupancy|utili[sz]ation|prevalence|sensitivity|specificity|accuracy|ro[aei]|ro(?:ic|ce)|cagr|irr|wacc)\b))",
    re.I,
)
_FALL = re.compile(rf"\b(?:{FALL}|down|less|fewer|below|cheaper|discount|sav(?:e[sd]?|ings?))\b", re.I)
_LOSS = re.compile(rf"\b(?:{LOSS}|impairments?|write-?offs?)\b", re.I)
_UP, _DOWN = f"(?:{RISE}|{GAIN}|up|change)", f"(?:{FALL}|{LOSS}|down)"
_OR = r"(?: ?[(/)][ (/)]*| or (?:an? )?)"
# "Increase/(decrease)" and "profit or loss" ask for a signed number.
_EITHER_WAY = re.compile(rf"\b(?:{_UP}{_OR}{_DOWN}|{_DOWN}{_OR}{_UP})\b", re.I)
_IN_ORDER = re.compile(r"\b(?:respective(?:ly)?|in (?:that|this|(?:a|de)scending|chronological) order)\b", re.I)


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
    percentage, fall, loss, in_order = (bool(words.search(request)) for words in (_PERCENTAGE, _FALL, _LOSS, _IN_ORDER))
    return Asked(percentage, fall, loss, in_order, tuple(dict.fromkeys(re.findall(r"(?:19|20)\d\d\b", request))))
