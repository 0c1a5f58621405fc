"""From a problem to the tokens that the policy continues."""

import re
from collections.abc import Mapping, Sequence
from heapq import nlargest
from typing import Any

from transformers import PretrainedConfig, PreTrainedTokenizerBase
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from rlprm.errors import UserError
from rlprm.rollout.steps import THINK_CLOSE, THINK_OPEN, StepSettings
from rlprm.types import Problem, Prompt, Query

SYSTEM_PROMPT = 'Work one step per line, then end with "Answer: " and the answer.'


class Prompter:
    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None = SYSTEM_PROMPT,
        template_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._system = system
        self._template_options = template_options or {}
        controls = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._control_tokens = re.compile("|".join(controls) or "(?!)")
        end_of_turn = get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
        self.end_token: int = tokenizer.eos_token_id if end_of_turn is None else end_of_turn

    def prompt(self, problem: Problem) -> Prompt:
        """Chat messages, or plain text for a model without a chat template. A TRL `prompt` column is used as it is."""
        if "prompt" in problem.columns:
            return problem.columns["prompt"]
        text = self._as_text(_describe(problem.query))
        if self.tokenizer.chat_template is None:
            return "\n\n".join(filter(None, [self._system, text])) + "\n"
        system = [{"role": "system", "content": self._system}] if self._system else []
        return [*system, {"role": "user", "content": text}]

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        if isinstance(prompt, str):
            return tuple(self.tokenizer(prompt).input_ids)
        options = {"add_generation_prompt": True, "return_dict": False, **self._template_options}
        return tuple(self.tokenizer.apply_chat_template(prompt, **options))

    def opens_thought(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the chat template has left the policy inside `<think>`."""
        return self.tokenizer.decode(prompt_ids[-16:]).rstrip().endswith(THINK_OPEN)

    def demonstration(self, problem: Problem, steps: StepSettings) -> tuple[int, ...]:
        """The gold solution as a completion that splits into its steps, with an end token."""
        lines = problem.reference.solution
        if steps.split == "numbered":
            lines = tuple(f"Step {number}: {line}" for number, line in enumerate(lines, start=1))
        if self.opens_thought(self.encode(self.prompt(problem))):
            lines = (*lines[:-1], THINK_CLOSE, lines[-1])
        text = ("\n\n" if steps.split == "blank_line" else "\n").join(lines)
        return (*self.tokenizer(self._as_text(text), add_special_tokens=False).input_ids, self.end_token)

    def check_lengths(self, problems: Sequence[Problem], config: PretrainedConfig, completion_tokens: int) -> None:
        """Refuse now a prompt that would overrun the model later. Only the longest texts are worth tokenising."""
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        for problem in nlargest(32, problems, key=lambda p: len(p.query.context) + len(p.query.question)):
            length = len(self.encode(self.prompt(problem)))
            if limit and length + completion_tokens > limit:
                raise UserError(
                    f"Problem '{problem.id}' has a prompt of {length} tokens; with {completion_tokens} more, it "
                    f"exceeds the model's {limit}. Lower data.max_context_chars or trainer.max_completion_length."
                )

    def _as_text(self, text: str) -> str:
        """A zero-width space inside each control token keeps a document from forging a turn."""
        return self._control_tokens.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)


def _describe(query: Query) -> str:
    options = [f"{letter}. {text}" for letter, text in query.options.items()]
    return "\n\n".join(filter(None, [query.context, "\n".join([query.question, *options])]))
