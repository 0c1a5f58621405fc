"""Reward functions written for TRL."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from transformers import PreTrainedModel
from trl.trainer.utils import get_callable_name

from rlprm.errors import UserError
from rlprm.rewards.base import Reward, UsesPolicy
from rlprm.rollout.chains import Chains
from rlprm.tools.running import start_awaiting
from rlprm.types import Group, Problem, Rollout

_SUPPLIED = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}


class FunctionReward(Reward, UsesPolicy):
    """Calls a function, plain or async, with the keywords that TRL would give it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = get_callable_name(function)
        self._function = function
        unbound = function.func if isinstance(function, partial) else function
        self.scores_validation = all(getattr(each, "scores_validation", True) for each in (function, unbound))
        self._columns: set[str] = set()

    def attach(self, policy: PreTrainedModel, chains: Chains, trainer_keywords: Callable[[], dict[str, Any]]) -> None:
        self._tokenizer, self._trainer_keywords = chains.prompter.tokenizer, trainer_keywords

    def check(self, problems: Sequence[Problem]) -> None:
        # In a mixture, a column is passed even when no problem of the batch has it.
        columns = {column for problem in problems for column in _row(problem)}
        try:
            inspect.signature(self._function).bind(**dict.fromkeys([*columns, *_SUPPLIED]))
        except TypeError as error:
            raise UserError(
                f"The reward function '{self.name}' cannot be called: {error}. It must take `**kwargs`, and may ask "
                f"for: {', '.join([*sorted(_SUPPLIED), *sorted(columns)])}."
            ) from None
        self._columns |= columns

    def score(self, groups: Sequence[Group]) -> Sequence[float | None]:
        owners = [group for group in groups for _ in group.rollouts]
        rows = [_row(group.problem) for group in owners]
        ids = [rollout.ids for group in groups for rollout in group.rollouts]
        keywords = {column: [row.get(column) for row in rows] for column in self._columns} | self._trainer_keywords()
        keywords["prompts"] = [group.prompt for group in owners]
        keywords["completion_ids"] = ids
        keywords["completions"] = [self._completion(group, rollout) for group in groups for rollout in group.rollouts]
        scores = self._function(**keywords)
        return start_awaiting(scores).result() if inspect.isawaitable(scores) else scores

    def _completion(self, group: Group, rollout: Rollout) -> str | list[dict[str, Any]]:
        """Tool output is in messages of its own, as in TRL, and is left out of plain text."""
        ids, start = rollout.ids, 0
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        messages: list[dict[str, Any]] = []
        for reply, adjacent in groupby(rollout.calls, key=lambda call: call.output_tokens):
            calls = list(adjacent)
            made = [{"type": "function", "function": {"name": c.tool, "arguments": dict(c.arguments)}} for c in calls]
            said = ids[start : reply.start if isinstance(group.prompt, str) else calls[0].tokens.start]
            messages.append({"role": "assistant", "content": decode(said), "tool_calls": made})
            messages += [{"role": "tool", "name": call.tool, "content": call.output} for call in calls]
            start = reply.stop
        messages.append({"role": "assistant", "content": decode(ids[start:])})
        if isinstance(group.prompt, str):
            return "".join(message["content"] for message in messages if message["role"] == "assistant")
        return messages


def _row(problem: Problem) -> dict[str, Any]:
    query, reference = problem.query, problem.reference
    row = {"id": problem.id, "question": query.question, "context": query.context, "options": dict(query.options)}
    gold = {"answer": reference.answer, "steps": list(reference.steps)} if reference.answer else {}
    return {name: value for name, value in {**row, **gold, **problem.columns}.items() if name != "prompt"}
