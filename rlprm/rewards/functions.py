"""The rewards that TRL takes: functions, and reward models."""

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from pydantic import Field
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase
from trl.trainer.utils import get_callable_name

from rlprm.errors import UserError
from rlprm.models.loading import Placement, by_size, load_tokenizer
from rlprm.rewards.base import Reward, Setup, UsesPolicy
from rlprm.rollout.chains import Chains
from rlprm.settings import Settings
from rlprm.tools.running import start_awaiting
from rlprm.types import Group, Problem, Rollout

_SUPPLIED = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}

Completion = str | list[dict[str, Any]]


class FunctionReward(Reward, UsesPolicy):
    """Calls a function, plain or async, with the keywords that TRL would give it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = get_callable_name(function)
        self._function = function
        unbound = function.func if isinstance(function, partial) else function
        self.scores_validation = all(getattr(each, "scores_validation", True) for each in (function, unbound))
        self._columns: set[str] = set()
        self._supplied = _SUPPLIED | {"environments"}  # until it is known whether there are any

    def attach(self, policy: PreTrainedModel, chains: Chains, trainer_keywords: Callable[[], dict[str, Any]]) -> None:
        self._tokenizer, self._trainer_keywords = chains.prompter.tokenizer, trainer_keywords

    def check_setup(self, setup: Setup) -> None:
        self._supplied = _SUPPLIED | {"environments"} if setup.environments else _SUPPLIED

    def check(self, problems: Sequence[Problem]) -> None:
        # In a mixture, a column is passed even when no problem of the batch has it.
        columns = {column for problem in problems for column in problem.row}
        try:
            inspect.signature(self._function).bind(**dict.fromkeys([*columns, *self._supplied]))
        except TypeError as error:
            raise UserError(
                f"The reward function '{self.name}' cannot be called: {error}. It must take `**kwargs`, and may ask "
                f"for: {', '.join([*sorted(self._supplied), *sorted(columns)])}."
            ) from None
        self._columns |= columns

    def score(self, groups: Sequence[Group]) -> Sequence[float | None]:
        pairs = [(group, rollout) for group in groups for rollout in group.rollouts]
        rows = [group.problem.row for group, _ in pairs]
        keywords = {column: [row.get(column) for row in rows] for column in self._columns} | self._trainer_keywords()
        keywords["prompts"] = [group.prompt for group, _ in pairs]
        keywords["completion_ids"] = [rollout.ids for _, rollout in pairs]
        keywords["completions"] = [_completion(self._tokenizer, *pair) for pair in pairs]
        if environments := [rollout.episode.environment for _, rollout in pairs if rollout.episode]:
            keywords["environments"] = environments
        scores = self._function(**keywords)
        return start_awaiting(scores).result() if inspect.isawaitable(scores) else scores


class RewardModelSettings(Settings):
    model: str = Field(min_length=1)
    """A hub name or a folder."""
    placement: Placement = Placement()
    trust_remote_code: bool = False


class ModelReward(Reward, UsesPolicy):
    """A sequence classifier's first logit for the prompt and the completion. Keywords are `RewardModelSettings`."""

    def __init__(self, model: str | nn.Module, tokenizer: PreTrainedTokenizerBase | None = None, **options: Any):
        self._given, self._given_tokenizer = None if isinstance(model, str) else model, tokenizer
        source = model if isinstance(model, str) else getattr(model, "name_or_path", None) or type(model).__name__
        self.settings = RewardModelSettings(model=source, **options)
        self.name = source.rstrip("/").rpartition("/")[2]

    def attach(self, policy: PreTrainedModel, chains: Chains, *_: Any) -> None:
        self._prompter = chains.prompter
        self._tokenizer = self._given_tokenizer or load_tokenizer(self.settings.model, self.settings.trust_remote_code)
        self._tokenizer.pad_token = self._tokenizer.pad_token or self._tokenizer.eos_token
        self._model.config.pad_token_id = self._tokenizer.pad_token_id  # by which it finds a row's last token

    @torch.inference_mode()
    def score(self, groups: Sequence[Group]) -> list[float]:
        rows = [self._encode(group, rollout) for group in groups for rollout in group.rollouts]
        scores: dict[tuple[int, ...], float] = {}
        for batch in by_size(rows, len, self.settings.placement.tokens_a_batch):
            inputs = self._tokenizer.pad({"input_ids": [*map(list, batch)]}, padding_side="right", return_tensors="pt")
            scores.update(zip(batch, self._model(**inputs.to(self._model.device)).logits[:, 0].tolist(), strict=True))
        return [scores[row] for row in rows]

    @cached_property
    def _model(self) -> Any:
        settings = self.settings
        if self._given is not None:
            return self._given.to(settings.placement.own_device()).eval()
        options = {"num_labels": 1, "trust_remote_code": settings.trust_remote_code}
        return settings.placement.load(AutoModelForSequenceClassification, settings.model, **options)

    def _encode(self, group: Group, rollout: Rollout) -> tuple[int, ...]:
        whole: Any = group.prompt + _completion(self._prompter.tokenizer, group, rollout)  # type: ignore[operator]
        if not isinstance(whole, str):
            if self._tokenizer.chat_template is None:
                raise UserError(f"The reward model '{self.name}' has no chat template, and the prompts are chats.")
            whole = self._tokenizer.apply_chat_template(whole, tokenize=False, **self._prompter.template_options)
        return tuple(self._tokenizer(whole, add_special_tokens=False).input_ids)


def _completion(tokenizer: PreTrainedTokenizerBase, group: Group, rollout: Rollout) -> Completion:
    """Tool output is in messages of its own, as in TRL, and is left out of plain text."""
    ids, start = rollout.ids, 0
    decode = partial(tokenizer.decode, skip_special_tokens=True)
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
