"""What a dry run prints above its recipe."""

from collections.abc import Iterable, Sequence

from rlprm.errors import UserError
from rlprm.files.text import printable
from rlprm.pipeline.policies import make_prompter
from rlprm.pipeline.recipe import Recipe
from rlprm.tasks.inspection import prompt_text
from rlprm.tools.base import Tool
from rlprm.types import Problem


def as_comments(lines: Iterable[str]) -> str:
    """In both YAML and Python, whatever the lines hold."""
    return "".join(f"# {printable(line)}".rstrip() + "\n" for line in lines)


def prompt_lines(recipe: Recipe, tools: Sequence[Tool], problem: Problem) -> list[str]:
    """One whole prompt, as the policy will see it."""
    try:
        prompter = make_prompter(recipe, tools)
    except UserError:  # a dry run needs no network
        system = None if "prompt" in problem.columns else recipe.system_prompt
        text, form = "\n\n".join(filter(None, [system, prompt_text(problem)])), "without the model's chat template"
    else:
        ids = prompter.encode_problem(problem)
        text, form = prompter.tokenizer.decode(ids, clean_up_tokenization_spaces=False), f"in {len(ids):,} tokens"
    # Users' text starts on the third line, since Python reads "coding:" in the first two as the file's encoding.
    return ["", f"One prompt, {form}:", *(f"| {line}" for line in text.split("\n")), ""]
