"""Gold solutions as the tokens that a policy would have sampled."""

import re
from collections.abc import Iterator, Sequence

from rlprm.rollout.backend import Continuation
from rlprm.rollout.prompts import Prompter
from rlprm.rollout.steps import THINK_CLOSE, Draft, StepSettings
from rlprm.rollout.toolbox import Turn
from rlprm.tools.gold import gold_calls, yields
from rlprm.types import GoldCall, Problem, Reference


def demonstration(
    prompter: Prompter, problem: Problem, steps: StepSettings, solution: Sequence[str] = ()
) -> Draft | None:
    """It splits into the gold steps, and has an end token. With tools, the gold calls are made and really answered.

    None if one of them does not get its gold result, since the steps would then state what the policy was never shown.
    A `solution` is written in place of the gold one, with a call for each of its true calculations.
    """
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
