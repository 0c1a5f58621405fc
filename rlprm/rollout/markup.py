"""Keeping people's and models' text from passing for markup."""

import re
from collections.abc import Callable
from functools import partial

from transformers import PreTrainedTokenizerBase


def defuser(tokenizer: PreTrainedTokenizerBase) -> Callable[[str], str]:
    """Defuses the tokenizer's control tokens, so that a document cannot forge a turn."""
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return partial(defuse, re.compile("|".join(map(re.escape, controls)) or "(?!)"))


def defuse(markers: re.Pattern[str], text: str) -> str:
    """Puts a zero-width space inside each match."""
    return markers.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)
