"""Answering a policy's tool calls between its turns."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any, Literal

from pydantic import Field
from transformers import PreTrainedTokenizerBase

from rlprm.errors import UserError
from rlprm.rollout.dialects import Dialect, Equations, Inline, Native
from rlprm.rollout.markup import defuse
from rlprm.rollout.sampling import Continuation
from rlprm.rollout.steps import Draft, token_texts
from rlprm.settings import Settings
from rlprm.tools.base import AnyTool, as_tools
from rlprm.tools.running import run_calls
from rlprm.types import Call, GoldCall, Query

_MOST_CALLS_A_TURN = 8
_MARKUP_TOKENS = 32  # around an output; a generous guess, for refusing prompts that leave no room
_CHARACTERS_A_TOKEN = 32  # more than any has, so that a huge output is cut before it is tokenised


class ToolSettings(Settings):
    """How tools are called, and how much of their output the policy sees."""

    format: Literal["auto", "native", "inline", "equations"] = "auto"
    """The chat template's own calls, inline tags, or `6 * 7 =` for the calculator. auto is native if it can be."""
    max_turns: int = Field(default=4, gt=0)
    """How many times a rollout may stop for tools. One more attempt cuts it off."""
    max_output_tokens: int = Field(default=256, gt=0)
    """Shared among the calls of a turn."""
    timeout_seconds: float = Field(default=10.0, gt=0, le=3600)
    show_context: bool = True
    """false keeps a problem's context out of its prompt, so that the policy must search it."""


@dataclass(frozen=True)
class Turn:
    """What the policy has just added to a draft."""

    query: Query
    prefix: tuple[int, ...]
    continuation: Continuation
    draft: Draft


class Toolbox:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        tools: Sequence[AnyTool],
        settings: ToolSettings,
        template_options: Mapping[str, Any],
    ) -> None:
        self.tools, self.settings = as_tools(tools), settings
        self._tokenizer = tokenizer
        self.dialect = self._choose_dialect(template_options)
        # Runs of spaces are added tokens in some vocabularies, and are harmless.
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        self._markup = re.compile("|".join([*map(re.escape, added), r"</?[A-Za-z_][\w.-]*>"]))

    @property
    def most_added_tokens(self) -> int:
        return self.settings.max_turns * (self.settings.max_output_tokens + _MARKUP_TOKENS)

    def answer(self, turns: Sequence[Turn]) -> list[bool]:
        """Runs the turns' calls and adds the replies to their drafts. Returns whether each got one."""
        found = [self._calls_in(turn) for turn in turns]
        asked = [(turn.query, call) for turn, calls in zip(turns, found, strict=True) for call in calls]
        finished = iter(run_calls(asked, self.tools, self.settings.timeout_seconds))
        return [self._reply(t.draft, list(islice(finished, len(calls)))) for t, calls in zip(turns, found, strict=True)]

    def can_make(self, calls: Sequence[GoldCall]) -> list[GoldCall]:
        """Those of a gold derivation's calls that a rollout would be allowed."""
        return [call for call in calls if self._arguments(call)][: self.settings.max_turns]

    def write_turn(self, lead: str, gold: GoldCall) -> Continuation:
        """The turn of a policy that says `lead` and then makes the call."""
        ids = self._encode(self.dialect.write_call(lead, Call(gold.tool, self._arguments(gold))))
        return Continuation(ids, finish="stop" if self.dialect.stops(ids) else "end")

    def _arguments(self, gold: GoldCall) -> dict[str, str]:
        """Empty unless the tool is here, and can be called with this one argument."""
        if (tool := self.tools.get(gold.tool)) is None:
            return {}
        arguments = dict.fromkeys(list(tool.parameters)[:1], defuse(self._markup, gold.argument))
        return {} if tool.objection(arguments) else arguments

    def _reply(self, draft: Draft, calls: Sequence[Call]) -> bool:
        if not calls:
            return False
        if calls[0].failure == "limit":
            draft.add_reply([], calls)
            return False
        room = max(self.settings.max_output_tokens // len(calls), 1)
        calls = [replace(call, output=self._shown(call.output, room)) for call in calls]
        ids = self._encode(self.dialect.write_reply(calls))
        # In some templates, the token that ends a turn of calls is also the first of the reply.
        draft.add_reply(ids[1:] if draft.finish == "end" and ids[0] == draft.ids[-1] else ids, calls)
        return True

    def _choose_dialect(self, template_options: Mapping[str, Any]) -> Dialect:
        wanted = self.settings.format
        try:
            if wanted == "equations":
                return Equations(self._tokenizer, self.tools)
            if wanted != "inline":
                return Native(self._tokenizer, self.tools, template_options)
        except ValueError as error:
            if wanted != "auto":
                raise UserError(f"tools.format cannot be {wanted} here: {error}. Use inline.") from None
        return Inline(self._tokenizer, self.tools)

    def _calls_in(self, turn: Turn) -> list[Call]:
        ids, draft = turn.continuation.ids, turn.draft
        pieces = token_texts(ids, self._tokenizer)
        found = self.dialect.find_calls("".join(pieces), turn.continuation, turn.prefix)
        offsets = list(accumulate(map(len, pieces)))
        starts = [len(draft.ids) - len(ids) + bisect_right(offsets, character) for character, _ in found]
        calls = []
        for index, (start, (_, call)) in enumerate(zip(starts, found, strict=True)):
            if draft.turns >= self.settings.max_turns:
                call = call.failed("limit", "no turns are left")
            elif index >= _MOST_CALLS_A_TURN:
                call = call.failed("malformed", "too many calls")
            end = min((later for later in starts if later > start), default=len(draft.ids))
            calls.append(replace(call, tokens=range(start, end)))
        return calls

    def _shown(self, output: str, room: int) -> str:
        text = defuse(self._markup, output[: room * _CHARACTERS_A_TOKEN].encode(errors="replace").decode())
        ids = self._encode(text)
        if len(ids) <= room and len(output) <= room * _CHARACTERS_A_TOKEN:
            return text
        # Not in the middle of a word, since part of a number would be a wrong number.
        start = self._tokenizer.decode(ids[: room - 1]).rstrip("\ufffd")
        return f"{start.rpartition(' ')[0] or start}..."

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
