"""A completion while it grows, turn by turn."""

from collections.abc import Sequence
from dataclasses import replace

from transformers import PreTrainedTokenizerBase

from rlprm.rollout.sampling import Continuation, Finish
from rlprm.types import Call, Step

_MOST_PENDING = 64  # tokens; past this, a run of invalid bytes is given up on, which keeps decoding linear


class Draft:
    def __init__(self, trunk: Sequence[Step] = ()) -> None:
        self.trunk = tuple(trunk)
        """The steps that it takes over from another rollout."""
        self.ids = [token for step in trunk for token in step.ids]
        self.entropies = [0.0] * len(self.ids)
        self.logprobs = [logprob for step in trunk for logprob in step.logprobs]
        self.calls = [call for step in trunk for call in step.calls]
        self.finish: Finish = "length"

    @property
    def replies(self) -> list[range]:
        """Where the tools' output stands."""
        return list(dict.fromkeys(call.output_tokens for call in self.calls))

    @property
    def turns(self) -> int:
        return len(self.replies)

    @property
    def spent(self) -> int:
        """How many tokens the policy has written."""
        return len(self.ids) - sum(map(len, self.replies))

    def add(self, continuation: Continuation) -> None:
        self.ids += continuation.ids
        self.entropies += continuation.entropies or [0.0] * len(continuation.ids)
        if self.logprobs or continuation.logprobs:
            self.logprobs += continuation.logprobs or [0.0] * len(continuation.ids)
        self.finish = continuation.finish

    def add_reply(self, ids: list[int], calls: Sequence[Call]) -> None:
        """The draft then counts as cut off, until the policy takes another turn."""
        place = range(len(self.ids), len(self.ids) + len(ids))
        self.calls += [replace(call, output_tokens=place) for call in calls]
        self.add(Continuation(ids))


def token_texts(ids: Sequence[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """What each token adds to the text. A character that spans tokens belongs to the last of them."""

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(ids[start:end], clean_up_tokenization_spaces=False)

    pieces = []
    context = done = 0  # some tokenizers decode a leading space only after another token
    for end in range(1, len(ids) + 1):
        text = decode(context, end)
        if text.endswith("\ufffd") and end < len(ids) and end - done < _MOST_PENDING:
            pieces.append("")
        else:
            pieces.append(text[len(decode(context, done)) :])
            context, done = done, end
    return pieces
