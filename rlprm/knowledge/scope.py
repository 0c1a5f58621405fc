"""Which passages of a knowledge base bear on a question about one document."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rlprm.types import Passage

_SUFFIX = re.compile(r"\.[a-z]{2,8}$")


class Scope:
    def __init__(self, passages: Sequence[Passage]) -> None:
        self._documents = np.array([passage.document for passage in passages], dtype=object)
        self._names = set(self._documents) - {""}
        self.allows = lru_cache(maxsize=256)(self._allows)

    def _allows(self, document: str) -> np.ndarray:
        """For each passage, whether it is that document's or belongs to none. All are, if there is no such document."""
        likeness = {name: _likeness(document, name) for name in self._names}
        if not (best := max(likeness.values(), default=0)):
            return np.ones(len(self._documents), dtype=bool)
        return np.array([not name or likeness[name] == best for name in self._documents])


def words_of(document: str) -> list[str]:
    """Those of its folders and its stem."""
    return re.findall(r"[^\W_]+", _SUFFIX.sub("", document.casefold()))


def _likeness(given: str, name: str) -> int:
    """How much of their ends two paths share, if one ends the other. Failing that, 1 if one has the other's words."""
    paths = [_SUFFIX.sub("", path.casefold()).replace("\\", "/").split("/") for path in (given, name)]
    shorter, longer = sorted(([part for part in path if part != "."] for path in paths), key=len)
    if longer[-len(shorter) :] == shorter:
        return 2 * len(shorter) + (len(shorter) == len(longer))
    phrases = sorted((f" {' '.join(words_of(path))} " for path in (given, name)), key=len)
    return phrases[0] in phrases[1]
