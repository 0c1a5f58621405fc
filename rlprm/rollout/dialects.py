"""The ways of writing tool calls: inline tags, a chat template's own, and plain equations for the calculator."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any, Protocol

from transformers import PreTrainedTokenizerBase
from trl import chat_template_utils as templates

from rlprm.rollout.sampling import Continuation
from rlprm.rollout.steps import THINK_CLOSE
from rlprm.tools.base import Tool
from rlprm.tools.calculator import is_calculation
from rlprm.types import Call

Found = tuple[int, Call]
"""A call that is yet to run, and the character at which it starts in its turn."""

_ASK = [{"role": "user", "content": "?"}]
_STAND_IN = "stand_in_tool"
_CLAUSE_START = re.compile(r".*[\n=:]\s*|\s*", re.DOTALL)


class Dialect(Protocol):
    instructions: str | None
    """For the system prompt."""
    template_options: dict[str, Any]
    stop_texts: tuple[str, ...]

    def stops(self, ids: Sequence[int]) -> bool:
        """Whether these tokens have just finished a call, without an end token."""

    def find_calls(self, text: str, turn: Continuation, prefix: Sequence[int]) -> list[Found]:
        """The calls in one turn of the policy's, which has this text."""

    def write_call(self, lead: str, call: Call) -> str:
        """A turn that says `lead` and then makes the call."""

    def write_reply(self, calls: Sequence[Call]) -> str:
        """What stands between a turn with these calls and the policy's next."""


class Inline:
    """`<calculator>6 * 7</calculator><result>42</result>`. A tool with other than one text parameter takes JSON."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: Mapping[str, Tool]) -> None:
        self._tokenizer, self._tools = tokenizer, tools
        self._closing = re.compile(f"</({'|'.join(map(re.escape, tools))})>")
        self.stop_texts: tuple[str, ...] = tuple(f"</{name}>" for name in tools)
        self._closing_tokens = max(len(f"</{name}>".encode()) for name in tools)
        self.template_options: dict[str, Any] = {}
        lines = ["You can call these tools, and each output follows in <result>:", *map(_usage, tools.values())]
        self.instructions: str | None = "\n".join(lines)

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


class Equations:
    """The policy writes `6 * 7 =`, and the calculator ends the line with ` 42`. No token is spent on markup.

    The calculation must be all that follows the start of the line, a colon or an equals sign, so that algebra or prose
    is never worked out in part.
    """

    stop_texts: tuple[str, ...] = ()  # not every "=" is a call

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: Mapping[str, Tool]) -> None:
        parameter = _text_parameter(tools["calculator"]) if list(tools) == ["calculator"] else None
        if parameter is None:
            raise ValueError("the calculator must be the only tool")
        self._tokenizer, self._parameter = tokenizer, parameter
        self.template_options: dict[str, Any] = {}
        self.instructions: str | None = 'Write a calculation and "=", and a calculator gives the result.'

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


class Native:
    """Calls as the chat template renders them, parsed as TRL parses them. Raises ValueError if it cannot be done."""

    stop_texts: tuple[str, ...] = ()

    def __init__(self, tokenizer: PreTrainedTokenizerBase, tools: Mapping[str, Tool], options: Mapping[str, Any]):
        if not templates.supports_tool_calling(tokenizer):
            raise ValueError("its chat template does not render tool calls")
        if getattr(tokenizer, "response_template", None) is None:
            templates.add_response_schema(tokenizer)
        # Some templates rewrite a turn once another follows it, and TRL has twins that do not.
        stable = templates.is_chat_template_prefix_preserving(tokenizer)
        self._options = {
            **options,
            "chat_template": None if stable else templates.get_training_chat_template(tokenizer),
        }
        self._tokenizer = tokenizer
        self.instructions: str | None = None
        self.template_options = {"tools": [tool.schema for tool in tools.values()]}
        lead_in = self.write_call("", Call(_STAND_IN, {})).partition(_STAND_IN)[0].rpartition(THINK_CLOSE)[2]
        self._opening = lead_in.strip().partition("\n")[0]
        if not self._opening:
            raise ValueError("nothing in its chat template marks where a call starts")

    def stops(self, ids: Sequence[int]) -> bool:
        return False

    def find_calls(self, text: str, turn: Continuation, prefix: Sequence[int]) -> list[Found]:
        if turn.finish != "end":
            return []
        said_from = text.rindex(THINK_CLOSE) if THINK_CLOSE in text else 0
        starts = [found.start() for found in re.compile(re.escape(self._opening)).finditer(text, said_from)]
        message = templates.parse_response(self._tokenizer, turn.ids, list(prefix), self.template_options["tools"])
        calls = [_native_call(entry.get("function", entry)) for entry in message.get("tool_calls") or ()]
        if starts and not calls:
            return [(starts[0], Call("", {}).failed("malformed", "the call cannot be parsed"))]
        if len(starts) != len(calls):  # one marker may stand before several calls
            starts = [min(starts, default=said_from)] * len(calls)
        return list(zip(starts, calls, strict=True))

    def write_call(self, lead: str, call: Call) -> str:
        asked, called = self._render(_ASK, True), self._render([*_ASK, _calling(lead, [call])], False)
        return called[len(commonprefix([asked, called])) :].rstrip()  # noqa: RUF071 (these are not paths)

    def write_reply(self, calls: Sequence[Call]) -> str:
        before = [*_ASK, _calling("", [Call(call.tool or _STAND_IN, {}) for call in calls])]
        outputs = [{"role": "tool", "name": call.tool, "content": call.output} for call in calls]
        return self._render(before + outputs, True)[len(self._render(before, False).rstrip()) :]

    def _render(self, messages: list[Any], prompting: bool) -> str:
        options = {**self._options, "tokenize": False, "add_generation_prompt": prompting}
        return self._tokenizer.apply_chat_template(messages, **options)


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
