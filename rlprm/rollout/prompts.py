"""From a problem to the tokens that the policy continues."""

from collections.abc import Mapping, Sequence
from heapq import nlargest
from itertools import islice
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from rlprm.errors import UserError
from rlprm.rollout.markup import defuser
from rlprm.rollout.steps import THINK_OPEN
from rlprm.rollout.toolbox import Toolbox, ToolSettings
from rlprm.tools.base import AnyTool
from rlprm.types import Problem, Prompt, Query

SYSTEM_PROMPT = 'Work one step per line, then end with "Answer: " and the answer.'
ADD_A_TEMPLATE = "Use its instruct variant, or put a chat_template.jinja in a local copy of the model."


class Prompter:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = SYSTEM_PROMPT,
        template_options: Mapping[str, Any] | None = None,
        tools: Sequence[AnyTool] = (),
        tool_settings: ToolSettings | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.system = system
        self.template_options = dict(template_options or {})
        self.toolbox: Toolbox | None = None
        if tools:
            self.toolbox = Toolbox(tokenizer, tools, tool_settings or ToolSettings(), self.template_options)
            # Without a system prompt, instructions go in the user's turn: some templates refuse the system role.
            self.system = system and "\n".join(filter(None, [system, self.toolbox.dialect.instructions]))
            self.template_options |= self.toolbox.dialect.template_options
        self.as_text = defuser(tokenizer)
        end_of_turn = get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
        self.end_token: int = tokenizer.eos_token_id if end_of_turn is None else end_of_turn

    def prompt(self, problem: Problem) -> Prompt:
        """Chat messages, or plain text for a model without a chat template. A TRL `prompt` column is used as it is."""
        if "prompt" in problem.columns:
            return problem.columns["prompt"]
        shows_context = self.toolbox is None or self.toolbox.settings.show_context
        return self.plain(_describe(problem.query, shows_context))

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
            return tuple(self.tokenizer(prompt).input_ids)
        if self.tokenizer.chat_template is None:
            raise UserError(f"The data holds conversations, and the model has no chat template. {ADD_A_TEMPLATE}")
        options = {"add_generation_prompt": True, "return_dict": False, **self.template_options}
        return tuple(self.tokenizer.apply_chat_template(prompt, **options))

    def opens_thought(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the chat template has left the policy inside `<think>`."""
        return self.tokenizer.decode(prompt_ids[-16:]).rstrip().endswith(THINK_OPEN)

    def encode_text(self, text: str) -> tuple[int, ...]:
        """Users' text as part of a completion."""
        return tuple(self.tokenizer(self.as_text(text), add_special_tokens=False).input_ids)

    def check_lengths(self, problems: Sequence[Problem], config: PretrainedConfig, completion_tokens: int) -> None:
        """Refuse now a prompt that would overrun the model later. Only the longest texts are worth tokenising."""
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        completion_tokens += self.toolbox.most_added_tokens if self.toolbox else 0
        longest = nlargest(32, problems, key=lambda p: len(str(p.columns.get("prompt") or _describe(p.query, True))))
        conversations = (problem for problem in problems if isinstance(problem.columns.get("prompt"), list))
        for problem in [*longest, *islice(conversations, 1)]:
            length = len(self.encode(self.prompt(problem)))
            if limit and length + completion_tokens > limit:
                raise UserError(
                    f"Problem '{problem.id}' has a prompt of {length} tokens; with {completion_tokens} more, it "
                    f"exceeds the model's {limit}. Lower data.max_context_chars or trainer.max_completion_length"
                    + (", or tools.max_output_tokens." if self.toolbox else ".")
                )


def _describe(query: Query, with_context: bool) -> str:
    return "\n\n".join(filter(None, [query.context if with_context else "", query.asked]))
