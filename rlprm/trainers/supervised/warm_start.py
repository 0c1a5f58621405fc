"""The warm start: supervised training on gold solutions, so that the policy writes steps and an answer."""

import logging
import random
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import not_
from typing import Self

from accelerate.utils import reduce
from pydantic import Field, model_validator
from torch import Tensor
from transformers import PreTrainedModel

from rlprm.client import EndpointSettings
from rlprm.errors import UserError
from rlprm.models.attention import share_if_possible
from rlprm.models.logprobs import PackedRows, packed_logprobs
from rlprm.models.packing import right_padded
from rlprm.rollout.backend import Continuation
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import THINK_CLOSE, Draft, StepSettings, cut_steps
from rlprm.rollout.toolbox import Turn
from rlprm.settings import Settings
from rlprm.tasks.answers import CheckerSettings
from rlprm.tools.gold import find_solution, gold_calls, in_one_expression, yields
from rlprm.trainers.supervised.fit import fit
from rlprm.types import GoldCall, Problem, Reference

logger = logging.getLogger(__name__)

_IGNORED = -100

Example = tuple[Sequence[int], Sequence[int], Sequence[bool]]
"""The tokens of a prompt and of its solution, and which of the latter are the policy's to write."""


class SampledSolutions(Settings):
    """For data without worked solutions: a problem's first sample that reaches the gold answer is taken as one."""

    teacher: str | None = Field(default=None, min_length=1)
    """The model that is sampled from; by default the policy. With an `endpoint`, the name that it serves."""
    endpoint: EndpointSettings | None = None
    """An OpenAI-compatible chat API."""
    samples: int = Field(default=8, gt=0, le=128)
    """For each problem."""
    problems: int | None = Field(default=None, gt=0)
    """At most this many are tried; by default 8 for each example."""
    temperature: float = Field(default=0.8, gt=0)
    max_tokens: int = Field(default=1024, gt=0)
    """For an endpoint. A local model has trainer.max_completion_length."""

    @model_validator(mode="after")
    def _names_what_is_served(self) -> Self:
        if self.endpoint and not self.teacher:
            raise ValueError("an `endpoint` needs the name of its model, as `teacher`")
        return self


class WarmStartSettings(Settings):
    examples: int = Field(default=64, gt=0)
    """At most this many training problems are drawn."""
    epochs: int = Field(default=1, gt=0)
    batch_size: int = Field(default=4, gt=0)
    learning_rate: float = Field(default=1e-3, gt=0)
    one_expression: bool = False
    """Show arithmetic as one expression. If too few problems have steps, look for one that gives their answer."""
    sampled: SampledSolutions | None = Field(default=None, exclude_if=not_)
    """In place of gold solutions. `{}` samples from the policy itself."""

    @property
    def tried(self) -> int:
        """The most problems that are sampled."""
        return (self.sampled and self.sampled.problems) or 8 * self.examples


def worked_problems(
    problems: Sequence[Problem], settings: WarmStartSettings, checker: CheckerSettings, seed: int
) -> list[Problem]:
    """The problems that the warm start shows, each with the solution that it shows."""
    if not settings.one_expression:
        return choose_demonstrations(problems, settings.examples, seed)
    distinct = list({id(problem): problem for problem in problems}.values())
    worked = [problem for problem in distinct if problem.reference.steps]
    unworked = [problem for problem in distinct if not problem.reference.steps]
    random.Random(seed).shuffle(unworked)
    solutions = filter(None, (find_solution(problem, checker) for problem in unworked))
    worked += islice(solutions, max(settings.examples - len(worked), 0))
    return [in_one_expression(problem, checker) for problem in choose_demonstrations(worked, settings.examples, seed)]


def choose_demonstrations(problems: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Problems with a gold derivation, since one without would teach the policy to skip its steps.

    They are drawn at even spaces from a list sorted by wording, so that even a few cover the kinds of derivation.
    """
    worked = list({id(problem): problem for problem in problems if problem.reference.steps}.values())
    if not worked:
        raise UserError("warm_start: no training problem has gold `steps`. Add some, or set `warm_start.sampled`.")
    rng = random.Random(seed)
    rng.shuffle(worked)
    worked.sort(key=lambda problem: re.sub(r"[\d.]", "", "".join(problem.reference.steps)))
    count, offset = min(count, len(worked)), rng.random()
    return [worked[int((index + offset) * len(worked) / count)] for index in range(count)]


def make_examples(prompter: Prompter, steps: StepSettings, problems: Sequence[Problem]) -> list[Example]:
    examples = list(filter(None, (as_example(prompter, steps, problem) for problem in problems)))
    if not examples:
        raise UserError("warm_start: the tools return no problem's gold results. Check them, or set it to null.")
    if dropped := len(problems) - len(examples):
        logger.warning("The warm start leaves out %d problems whose gold calls do not get their gold results.", dropped)
    return examples


def as_example(prompter: Prompter, steps: StepSettings, problem: Problem) -> Example | None:
    if (draft := demonstration(prompter, problem, steps)) is None:
        return None
    solution = cut_steps(draft, prompter.tokenizer, steps)
    return prompter.encode_problem(problem), solution.ids, solution.policy_mask


def demonstration(
    prompter: Prompter, problem: Problem, steps: StepSettings, solution: Sequence[str] = ()
) -> Draft | None:
    """A gold solution as the tokens that a policy would have sampled. With tools, its calls are really answered.

    None if one of them does not get its gold result, since the steps would then state what the policy was never shown.
    A `solution` is written in place of the gold one, with a call for each of its true calculations.
    """
    if prompter.environments:  # only the environment knows what it would have said
        return None
    reference = Reference("", tuple(solution)) if solution else problem.reference
    lines = steps.numbered(solution or reference.solution)
    prompt = prompter.encode(prompter.prompt(problem))
    if prompter.opens_thought(prompt):
        lines = [*lines[:-1], THINK_CLOSE, lines[-1]]
    toolbox, tokenizer = prompter.toolbox, prompter.tokenizer
    calls = toolbox.can_make(gold_calls(reference)) if toolbox else []
    draft = Draft()

    def as_turn(text: str) -> str:
        """A reply that ends its line needs no space or line break after it."""
        return text.lstrip() if tokenizer.decode(draft.ids[-1:]).endswith("\n") else text

    text = ""
    for index, line in enumerate(lines):
        for lead, gold in _around_calls(prompter.as_text(line), [call for call in calls if call.step == index]):
            text += lead
            if gold and toolbox:
                turn, prefix = toolbox.write_turn(as_turn(text), gold), (*prompt, *draft.ids)
                draft.add(turn)
                toolbox.answer([Turn(problem.query, prefix, turn, draft)])
                if not (draft.calls and yields(draft.calls[-1], gold)):
                    return None
                text = ""
        text += steps.separator if index < len(lines) - 1 else ""
    draft.add(Continuation([*prompter.encode_text(as_turn(text)), prompter.end_token], finish="end"))
    return draft


def _around_calls(line: str, calls: list[GoldCall]) -> Iterator[tuple[str, GoldCall | None]]:
    """Text, and the call after it. A call replaces its own equation, or else comes before what is left of the line."""
    for call in calls:
        spaced = r"[\s$]*".join(map(re.escape, "".join(call.argument.split())))
        equation = re.search(rf"{spaced}\s*=\s*\$?(?:[-\d.,]*\d|yes|no)", line)
        yield (line[: equation.start()] if equation else ""), call
        line = line[equation.end() :] if equation else f" {line.lstrip()}"
    yield line, None


def fine_tune(
    model: PreTrainedModel, examples: Sequence[Example], settings: WarmStartSettings, *, seed: int, bf16: bool
) -> None:
    loss = _packed_loss if share_if_possible(model) else _plain_loss
    fit("Warm start", model, examples, loss, settings, seed=seed, bf16=bf16)


def _packed_loss(model: PreTrainedModel, batch: list[Example]) -> Tensor:
    device = next(model.parameters()).device
    prompts, solutions, masks = zip(*batch, strict=True)
    logprobs, _ = packed_logprobs(model, PackedRows(prompts, solutions, max(map(len, solutions)), device))
    written = right_padded(masks, device)
    return -(logprobs * written).sum() / _mean_over_ranks(written.sum())


def _plain_loss(model: PreTrainedModel, batch: list[Example]) -> Tensor:
    device = next(model.parameters()).device
    ids = right_padded([[*prompt, *solution] for prompt, solution, _ in batch], device)
    written = right_padded([[*[False] * len(prompt), *mask] for prompt, _, mask in batch], device)
    tokens = _mean_over_ranks(written.sum())
    return model(input_ids=ids, labels=ids.where(written, _IGNORED), num_items_in_batch=tokens).loss


def _mean_over_ranks(tokens: Tensor) -> Tensor:
    """DDP averages the ranks' gradients, so with this divisor each token weighs the same on any rank."""
    return reduce(tokens.float(), "mean")
