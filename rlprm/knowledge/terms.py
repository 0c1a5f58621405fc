"""The terms that a knowledge base defines, and which ones each definition rests on."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from rlprm.knowledge.retrieval import tokenize
from rlprm.types import Passage

_LONGEST_TERM = 6


class Glossary:
    """A term is a passage's heading, if that is short: the words before its first "=" or ":"."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._entries = {words: each for each in reversed(passages) if (words := tuple(tokenize(term_of(each.text))))}

    def named_in(self, text: str) -> Iterator[Passage]:
        """The entries of the terms in a text. "Return on equity" names that term, and not "equity"."""
        # An operator stands between two terms, so "price / book value" does not name "price to book".
        words = [word for phrase in re.split(r"[=/*+,;]| [-.] ", text) for word in (*tokenize(phrase), "")]
        start = 0
        while start < len(words):
            runs = (tuple(words[start : start + size]) for size in range(_LONGEST_TERM, 0, -1))
            term = next(filter(self._entries.__contains__, runs), ())
            yield from [self._entries[term]] if term else ()
            start += len(term) or 1

    def reached_from(self, text: str, most: int) -> list[str]:
        """The terms in a text, then those in the first sentences of their entries, and so on."""
        found = list(dict.fromkeys(self.named_in(text)))
        for entry in found:
            if len(found) < most:
                found += [
                    each for each in dict.fromkeys(self.named_in(entry.text.partition(". ")[0])) if each not in found
                ]
        return [term_of(entry.text) for entry in found[:most]]


@lru_cache(maxsize=4096)
def term_of(text: str) -> str:
    """Empty if the text has no short heading."""
    heading, *rest = re.split("[=:]", text, maxsplit=1)
    return heading.strip() if rest and len(heading.split()) <= _LONGEST_TERM else ""
