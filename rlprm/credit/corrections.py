"""Finding the errors that a rollout goes back on."""

import re
from collections.abc import Sequence

from rlprm.credit.base import ScoredSteps

_RETRACTION = re.compile(
    r"\b(?:wait|oops|actually|instead|mistake\w*|errors?|wrong\w*|incorrect\w*|correct(?:ion|ed|ing)|mis(?:read|calc\w+)"
    r"|re-?(?:check|do|calc|comput|consider|read)\w*|should (?:be|have)|not (?:right|correct)|I meant)\b|^\W*no[,:]",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"\d+(?:[.,]\d+)*")


def corrections(rollout: ScoredSteps, passes: Sequence[bool]) -> dict[int, int]:
    """From each failed step that is put right, to the passing step that does so.

    A later step must take the error back or do its work again, and the answer must be right. So neither a lucky answer
    nor saying "wait" is enough. Where there is no gold answer, nothing may build on the wrong result.
    """
    texts, found = rollout.texts, dict[int, int]()
    for error in (index for index in range(len(texts)) if not passes[index] and index not in found):
        later = range(error + 1, len(texts))
        revision = next((index for index in later if _revises(texts[index], texts[error])), len(texts))
        fix = next((index for index in later if index >= revision and passes[index]), None)
        if fix is not None and (rollout.correct or (rollout.correct is None and _is_abandoned(texts, error, fix))):
            found |= {index: fix for index in range(error, fix) if not passes[index]}
    return found


def _revises(step: str, earlier: str) -> bool:
    """Whether it says that something was wrong, or states the same thing with other figures."""
    subject, earlier_subject = (text.rpartition("=")[0].partition("=")[0].strip() for text in (step, earlier))
    is_again = _FIGURE.sub("", step) == _FIGURE.sub("", earlier) or (bool(subject) and subject == earlier_subject)
    return bool(_RETRACTION.search(step)) or (is_again and step != earlier)


def _is_abandoned(texts: Sequence[str], error: int, fix: int) -> bool:
    result = _FIGURE.findall(texts[error])[-1:]
    others = [*texts[error + 1 : fix], *texts[fix + 1 :]]
    return bool(result) and not any(result[0] in _FIGURE.findall(text) for text in others)
