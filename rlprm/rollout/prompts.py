"""From a problem to the tokens that the policy continues."""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import partial
from heapq import nlargest
from typing import Any

from jinja2 import TemplateError
from transformers import PretrainedConfig, PreTrainedTokenizerBase
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from rlprm.errors import UserError, naming
from rlprm.files.text import defuse
from rlprm.rollout.environments import Environments
from rlprm.rollout.steps import THINK_OPEN
from rlprm.rollout.toolbox import Toolbox, ToolSettings
from rlprm.tools.base import AnyTool
from rlprm.types import Problem, Prompt, Query

SYSTEM_PROMPT = 'Work one step per line, then end with "Answer: " and the answer.'
ADD_A_TEMPLATE = "Use its instruct variant, or put a chat_template.jinja in a local copy of the model."
_TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
_TEMPLATE_DATE = date(2024, 7, 26)
"""Some templates print today's date. Prompts, and all that is cached by them, would then change overnight."""
_PROBE = "text of the first turn"


class Prompter:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = SYSTEM_PROMPT,
        template_options: Mapping[str, Any] | None = None,
        tools: Sequence[AnyTool] = (),
        tool_settings: ToolSettings | None = None,
        environments: Environments | None = None,
    ) -> None:
        self.environments = environments
        self._by_environment = {
            each: Prompter(tokenizer, system, template_options, [*tools, *each.tools], environments.settings)
            for each in environments or ()
            if environments
        }
        self.tokenizer = tokenizer
        self.system = system
        self.template_options = dict(template_options or {})
        self.toolbox: Toolbox | None = None
        if tools and not environments:
            self.toolbox = Toolbox(tokenizer, tools, tool_settings or ToolSettings(), self.template_options)
            # Without a system prompt, instructions go in the user's turn.
            self.system = system and "\n".join(filter(None, [system, self.toolbox.dialect.instructions]))
            self.template_options |= self.toolbox.dialect.template_options
        self.as_text = partial(defuse, control_tokens(tokenizer))
        end_of_turn = get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
        self.end_token: int = tokenizer.eos_token_id if end_of_turn is None else end_of_turn

    def of(self, problem: Problem) -> "Prompter":
        """The one that shows this problem's tools, which are not the same in every environment."""
        return self._by_environment[self.environments.of(problem)] if self.environments else self

    def prompt(self, problem: Problem) -> Prompt:
        """Chat messages, or plain text for a model without a chat template. A TRL `prompt` column is used as it is."""
        if "prompt" in problem.columns:
            return problem.columns["prompt"]
        shows_context = self.toolbox is None or self.toolbox.settings.show_context
        return self.plain(describe(problem.query, shows_context))

    def plain(self, text: str) -> Prompt:
        """A prompt in which the user says this."""
        text = self.as_text(text)
        if self.toolbox and not self.system:
            text = "\n\n".join(filter(None, [self.toolbox.dialect.instructions, text]))
        if self.tokenizer.chat_template is None:
            return "\n\n".join(filter(None, [self.system, text])) + "\n"
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": text}]

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, str):
            has_start = bool(self.tokenizer.bos_token) and prompt.startswith(self.tokenizer.bos_token)
            return tuple(self.tokenizer(prompt, add_special_tokens=not has_start).input_ids)
        if self.tokenizer.chat_template is None:
            raise UserError(f"The data holds conversations, and the model has no chat template. {ADD_A_TEMPLATE}")
        try:
            return tuple(self._apply_template(self.with_system_shown(prompt), return_dict=False))
        except (TemplateError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            raise UserError(
                f"The model's chat template refuses a conversation of the roles {', '.join(_roles(prompt))} "
                f"({reason}). Change the messages to suit it."
            ) from None

    def encode_problem(self, problem: Problem) -> tuple[int, ...]:
        """Its prompt's tokens. An error names the problem."""
        with naming(f"Problem '{problem.id}'"):
            own = self.of(problem)
            return own.encode(own.prompt(problem))

    def with_system_shown(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Where the template refuses a system turn or drops it, its text opens the user's turn."""
        match messages:
            case [{"role": "system", "content": str(system)}, {"role": "user", "content": str(text)} as user, *rest]:
                if not self._shows_first_turn(messages) and self._shows_first_turn([user]):
                    return [user | {"content": "\n\n".join(filter(None, [system, text]))}, *rest]
        return messages

    def _shows_first_turn(self, messages: list[dict[str, Any]]) -> bool:
        try:
            return _PROBE in self._apply_template([messages[0] | {"content": _PROBE}, *messages[1:]], tokenize=False)
        except TemplateError:
            return False

    def _apply_template(self, messages: list[dict[str, Any]], **output: bool) -> Any:
        is_begun = begun_reply(messages) is not None
        options: dict[str, Any] = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun}
        options |= self.template_options | output
        template = self.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        return self.tokenizer.apply_chat_template(messages, **options | {"chat_template": self.undated(template)})

    @staticmethod
    def undated(template: str) -> str:
        return _TODAY.sub(lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), template)

    def opens_thought(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the chat template has left the policy inside `<think>`."""
        return self.tokenizer.decode(prompt_ids[-16:]).rstrip().endswith(THINK_OPEN)

    @property
    def thinks_unasked(self) -> bool:
        """Whether the chat template has the policy think before it answers, though the user did not ask for that."""
        if self.tokenizer.chat_template is None or self.template_options.get("enable_thinking"):
            return False
        render = partial(self._apply_template, [{"role": "user", "content": _PROBE}], tokenize=False)
        usual = render()
        return usual.rstrip().endswith(THINK_OPEN) or usual != render(enable_thinking=False)

    def encode_text(self, text: str) -> tuple[int, ...]:
        """Users' text as part of a completion."""
        return tuple(self.tokenizer(self.as_text(text), add_special_tokens=False).input_ids)

    def check_lengths(self, problems: Sequence[Problem], config: PretrainedConfig, completion_tokens: int) -> int:
        """Refuse now a prompt that would fail later. It tries the longest texts, and each order of roles once.

        Returns the most tokens that a rollout of those may reach.
        """
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        toolboxes = filter(None, (each.toolbox for each in [self, *self._by_environment.values()]))
        completion_tokens += max((each.most_added_tokens(bool(self.environments)) for each in toolboxes), default=0)
        longest = nlargest(32, problems, key=lambda p: len(str(p.columns.get("prompt") or describe(p.query))))
        by_roles = {_roles(problem.columns.get("prompt")): problem for problem in reversed(problems)}
        lengths = [(problem, len(self.encode_problem(problem))) for problem in [*longest, *by_roles.values()]]
        for problem, length in lengths:
            if limit and length + completion_tokens > limit:
                raise UserError(
                    f"Problem '{problem.id}' has a prompt of {length} tokens; with {completion_tokens} more, it "
                    f"exceeds the model's {limit}. Lower data.max_context_chars or trainer.max_completion_length"
                    + (", or tools.max_output_tokens." if self.toolbox else ".")
                )
        return max((length for _, length in lengths), default=0) + completion_tokens


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    """What must be defused in a document, or it could forge a turn."""
    controls = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    return re.compile("|".join(map(re.escape, controls)) or "(?!)")


def begun_reply(prompt: Prompt | None) -> str | None:
    """The text of the assistant's turn that a conversation ends with, which the policy continues."""
    match prompt:
        case [*_, {"role": "assistant", "content": str(text)}]:
            return text
        case [*_, {"role": "assistant", "content": [*_, {"text": str(text)}]}]:
            return text
    return None


def _roles(prompt: Prompt | None) -> tuple[str, ...]:
    messages = prompt if isinstance(prompt, list) else []
    return tuple(str(each.get("role")) for each in messages if isinstance(each, Mapping))


def describe(query: Query, with_context: bool = True) -> str:
    return "\n\n".join(filter(None, [query.context if with_context else "", query.asked]))
