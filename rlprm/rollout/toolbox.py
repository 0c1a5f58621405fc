"""Answering a policy's tool calls between its turns, in one of three formats: inline tags, native or equations."""

import json
import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from os.path import commonprefix
from typing import Any, Literal

from pydantic import Field
from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils as templates

from rlprm.errors import UserError
from rlprm.files.text import defuse
from rlprm.rollout.backend import Continuation
from rlprm.rollout.steps import THINK_CLOSE, Draft, token_texts
from rlprm.settings import Settings
from rlprm.tools.base import AnyTool, Tool, as_tools
from rlprm.tools.calculator import is_calculation
from rlprm.tools.running import run_calls
from rlprm.types import Call, GoldCall, Query

Found = tuple[int, Call]
"""A call that is yet to run, and the character at which it starts in its turn."""

_ASK = [{"role": "user", "content": "?"}]
_OWN_TAGS = ("result", "think", "answer")
_STAND_IN = "stand_in_tool"
_CLAUSE_START = re.compile(r".*[\n=:]\s*|\s*", re.DOTALL)
_JSON_CALL = re.compile(
    r'(<\|python_tag\|>\s*)?(?P<json>\{\s*("type"\s*:\s*"function"\s*,\s*)?'
    r'"name"\s*:\s*"[^"]*"\s*,\s*"(parameters|arguments)")'
)
_UNPARSED = Call("", {}).failed("malformed", "the call cannot be parsed")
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


class Dialect(ABC):
    instructions: str | None = None
    """For the system prompt."""
    template_options: Mapping[str, Any] = {}
    stop_texts: tuple[str, ...] = ()

    def stops(self, ids: Sequence[int]) -> bool:
        """Whether these tokens have just finished a call, without an end token."""
        return False

    @abstractmethod
    def find_calls(self, text: str, turn: Continuation, prefix: Sequence[int]) -> list[Found]:
        """The calls in one turn of the policy's, which has this text."""

    @abstractmethod
    def write_call(self, lead: str, call: Call) -> str:
        """A turn that says `lead` and then makes the call."""

    @abstractmethod
    def write_reply(self, calls: Sequence[Call]) -> str:
        """What stands between a turn with these calls and the policy's next."""


class Inline(Dialect):
    """`<calculator>6 * 7</calculator><result>42</result>`. A tool with other than one text parameter takes JSON."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: Mapping[str, Tool]) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._closing = re.compile(f"</({'|'.join(map(re.escape, tools))})>")
        self.stop_texts = tuple(f"</{name}>" for name in tools)
        self._closing_tokens = max(len(f"</{name}>".encode()) for name in tools)
        lines = ["You can call these tools, and each output follows in <result>:", *map(_usage, tools.values())]
        self.instructions = "\n".join(lines)

    def stops(self, ids: Sequence[int]) -> bool:
        return bool(self._closing.search(self._tokenizer.decode(ids[-self._closing_tokens :])))

    def find_calls(self, text: str, turn: Continuation, prefix: Sequence[int]) -> list[Found]:
        if turn.finish != "stop" or not (closing := self._closing.search(text)):
            return []
        name = closing[1]
        before, opening, body = text[: closing.start()].rpartition(f"<{name}>")
        if not opening:
            return [(closing.start(), Call(name, {}).failed("malformed", f"no opening <{name}>"))]
        if parameter := _text_parameter(self._tools[name]):
            return [(len(before), Call(name, {parameter: body.strip()}))]
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(body.strip() or "{}"), dict):
                return [(len(before), Call(name, arguments))]
        return [(len(before), Call(name, {}).failed("malformed", "the arguments must be a JSON object"))]

    def write_call(self, lead: str, call: Call) -> str:
        body = call.argument_text if _text_parameter(self._tools[call.tool]) else json.dumps(call.arguments)
        return f"{lead}<{call.tool}>{body}</{call.tool}>"

    def write_reply(self, calls: Sequence[Call]) -> str:
        return "".join(f"<result>{call.output}</result>" for call in calls)


class Equations(Dialect):
    """The policy writes `6 * 7 =`, and the calculator ends the line with ` 42`. No token is spent on markup.

    The calculation must be all that follows the start of the line, a colon or an equals sign, so that algebra or prose
    is never worked out in part. Since not every "=" is a call, it has no stop texts.
    """

    instructions = 'Write a calculation and "=", and a calculator gives the result.'

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: Mapping[str, Tool]) -> None:
        parameter = _text_parameter(tools["calculator"]) if list(tools) == ["calculator"] else None
        if parameter is None:
            raise ValueError("the calculator must be the only tool")
        self._tokenizer, self._parameter = tokenizer, parameter

    def stops(self, ids: Sequence[int]) -> bool:
        return self._tokenizer.decode(ids[-1:]).endswith("=") and bool(self._calls(self._tokenizer.decode(ids)))

    def find_calls(self, text: str, turn: Continuation, prefix: Sequence[int]) -> list[Found]:
        return self._calls(text) if turn.finish == "stop" else []

    def write_call(self, lead: str, call: Call) -> str:
        lead = f"{lead.rstrip()}: " if _CLAUSE_START.sub("", lead, count=1) else lead
        return f"{lead}{call.argument_text} ="

    def write_reply(self, calls: Sequence[Call]) -> str:
        return "".join(f" {call.output}\n" for call in calls)

    def _calls(self, text: str) -> list[Found]:
        before = text.removesuffix("=")
        clause = _CLAUSE_START.sub("", before, count=1)
        call = Call("calculator", {self._parameter: clause.strip()})
        return [(len(before) - len(clause), call)] if is_calculation(clause) else []


class Native(Dialect):
    """Calls as the chat template renders them, parsed as TRL parses them. Raises ValueError if it cannot be done."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: Mapping[str, Tool], options: Mapping[str, Any]):
        if not templates.supports_tool_calling(tokenizer):
            raise ValueError("its chat template does not render tool calls")
        if getattr(tokenizer, "response_template", None) is None:
            templates.add_response_schema(tokenizer)
        # Some templates rewrite a turn once another follows it, and TRL has twins that do not.
        stable = templates.is_chat_template_prefix_preserving(tokenizer)
        template = None if stable else templates.get_training_chat_template(tokenizer)
        self._tokenizer, self._options = tokenizer, {**options, "chat_template": template}
        self.template_options = {"tools": [tool.schema for tool in tools.values()]}
        lead_in = self.write_call("", Call(_STAND_IN, {})).partition(_STAND_IN)[0].rpartition(THINK_CLOSE)[2]
        self.opening = lead_in.strip().partition("\n")[0]
        if not self.opening:
            raise ValueError("nothing in its chat template marks where a call starts")

    def find_calls(self, text: str, turn: Continuation, prefix: Sequence[int]) -> list[Found]:
        if turn.finish != "end":
            return []
        said_from = text.rindex(THINK_CLOSE) if THINK_CLOSE in text else 0
        starts = [found.start() for found in re.compile(re.escape(self.opening)).finditer(text, said_from)]
        message = templates.parse_response(self._tokenizer, turn.ids, list(prefix), self.template_options["tools"])
        calls = [_native_call(entry.get("function", entry)) for entry in message.get("tool_calls") or ()]
        if starts and not calls:
            return [(starts[0], _UNPARSED)]
        if len(starts) != len(calls):  # one marker may stand before several calls
            starts = [min(starts, default=said_from)] * len(calls)
        return list(zip(starts, calls, strict=True))

    def write_call(self, lead: str, call: Call) -> str:
        asked, called = self._render(_ASK, True), self._render([*_ASK, _calling(lead, [call])], False)
        return called[len(commonprefix([asked, called])) :].rstrip()  # noqa: RUF071 (these are not paths)

    def write_reply(self, calls: Sequence[Call]) -> str:
        before = [*_ASK, _calling("", [Call(call.tool or _STAND_IN, {}) for call in self._as_rendered(calls)])]
        outputs = [{"role": "tool", "name": call.tool, "content": call.output} for call in calls]
        return self._render(before + outputs, True)[len(self._render(before, False).rstrip()) :]

    def _as_rendered(self, calls: Sequence[Call]) -> Sequence[Call]:
        """Those that the template can show in one turn."""
        return calls

    def _render(self, messages: list[Any], prompting: bool) -> str:
        options = {**self._options, "tokenize": False, "add_generation_prompt": prompting}
        return self._tokenizer.apply_chat_template(messages, **options)


class BareJson(Native):
    """Llama 3's calls. Its template shows one form, without any text before it, and its models write several."""

    def find_calls(self, text: str, turn: Continuation, prefix: Sequence[int]) -> list[Found]:
        found: list[Found] = []
        end = 0
        while turn.finish == "end" and (start := _JSON_CALL.search(text, end)):
            try:
                call, end = json.JSONDecoder().raw_decode(text, start.start("json"))
                arguments = call.get("parameters", call.get("arguments", {}))
                found.append((start.start(), _native_call({"name": str(call["name"]), "arguments": arguments})))
            except (ValueError, RecursionError):
                return [*found, (start.start(), _UNPARSED)]
        return found

    def write_call(self, lead: str, call: Call) -> str:
        return lead + super().write_call("", call)

    def _as_rendered(self, calls: Sequence[Call]) -> Sequence[Call]:
        return calls[:1]


def _text_parameter(tool: Tool) -> str | None:
    """The name of the tool's only parameter, if that is text."""
    types = [parameter.get("type") for parameter in tool.parameters.values()]
    return next(iter(tool.parameters)) if types == ["string"] else None


def _usage(tool: Tool) -> str:
    shapes = {name: parameter.get("type", "any") for name, parameter in tool.parameters.items()}
    body = _text_parameter(tool) or json.dumps(shapes)
    return f"<{tool.name}>{body}</{tool.name}> {tool.schema['function']['description']}"


def _native_call(function: Mapping[str, Any]) -> Call:
    if isinstance(arguments := function["arguments"], dict):
        return Call(function["name"], arguments)
    return Call(function["name"], {}).failed("malformed", "the arguments must be an object")


def _calling(content: str, calls: Sequence[Call]) -> dict[str, Any]:
    entries = [{"type": "function", "function": {"name": c.tool, "arguments": dict(c.arguments)}} for c in calls]
    return {"role": "assistant", "content": content.rstrip(), "tool_calls": entries}


@dataclass(frozen=True)
class Turn:
    """What the policy has just added to a draft."""

    query: Query
    prefix: tuple[int, ...]
    continuation: Continuation
    draft: Draft
    own_tools: Mapping[str, Tool] = field(default_factory=dict)
    """Its environment's, which take the place of the toolbox's of the same names."""
    room: int | None = None
    """The tokens that are left for output, where that counts towards the rollout's length."""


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
        # Other tags are left alone, since a page's or a program's may have to be quoted back.
        tags = {*_OWN_TAGS, *self.tools, *re.findall(r"</([A-Za-z_][\w.-]*)>", str(tokenizer.chat_template))}
        self._markup = re.compile("|".join([*map(re.escape, added), *(f"</?{re.escape(tag)}>" for tag in tags)]))

    def most_added_tokens(self, counts_output: bool) -> int:
        """Beyond the limit on a completion's length."""
        if counts_output:
            return _MOST_CALLS_A_TURN * _MARKUP_TOKENS
        return self.settings.max_turns * (self.settings.max_output_tokens + _MARKUP_TOKENS)

    def answer(self, turns: Sequence[Turn]) -> list[bool]:
        """Runs the turns' calls and adds the replies to their drafts. Returns whether each got one."""
        found = [self._calls_in(turn) for turn in turns]
        asked = [
            (t.query, c, self.tools | dict(t.own_tools)) for t, calls in zip(turns, found, strict=True) for c in calls
        ]
        finished = iter(run_calls(asked, self.settings.timeout_seconds))
        return [self._reply(t, list(islice(finished, len(calls)))) for t, calls in zip(turns, found, strict=True)]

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

    def _reply(self, turn: Turn, calls: Sequence[Call]) -> bool:
        draft, most = turn.draft, self.settings.max_output_tokens
        if not calls:
            return False
        if calls[0].failure == "limit":
            draft.add_reply([], calls)
            return False
        room = max((most if turn.room is None else min(most, turn.room)) // len(calls), 1)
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
                native = Native(self._tokenizer, self.tools, template_options)
                return BareJson(self._tokenizer, self.tools, template_options) if native.opening[0] == "{" else native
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
            if len(draft.replies) >= self.settings.max_turns:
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
