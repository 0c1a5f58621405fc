"""Exact match and word F1, normalised as in the SQuAD, HotpotQA and MuSiQue benchmarks."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_VERDICTS = (["yes"], ["no"], ["noanswer"])


def overlap(answer: str | None, golds: Sequence[str]) -> dict[str, float]:
    """Each against the gold answer or alias that suits it best."""
    found = _words(answer or "")
    return {
        "exact_match": float(answer is not None and found in map(_words, golds)),
        "f1": max(_f1(found, _words(gold)) for gold in golds),
    }


def _f1(found: list[str], gold: list[str]) -> float:
    if found != gold and (found in _VERDICTS or gold in _VERDICTS):  # HotpotQA gives these no partial credit
        return 0.0
    return 2 * (Counter(found) & Counter(gold)).total() / max(len(found) + len(gold), 1)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()
