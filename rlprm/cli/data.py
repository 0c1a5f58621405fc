"""`rlprm data`: commands on datasets."""

import json
import sys
from dataclasses import replace
from typing import Annotated

import typer

app = typer.Typer(no_args_is_help=True, help="Work with datasets.")


@app.command()
def convert(
    file: Annotated[str, typer.Argument(help="A JSON or JSON Lines file, or a Hugging Face dataset's name or folder.")],
    split: Annotated[str | None, typer.Option(help="The split of a Hugging Face dataset.")] = None,
    subset: Annotated[str | None, typer.Option(help="The subset (configuration) of a Hugging Face dataset.")] = None,
    max_context_chars: Annotated[
        int | None, typer.Option(min=0, help="Cut each report to the passages that its question needs.")
    ] = None,
) -> None:
    """Print a dataset of any supported format as JSON Lines: id, question, context, answer and the rest."""
    from rlprm.knowledge.reports import cut_report
    from rlprm.tasks.readers import problem_to_row, read_problems

    for problem in read_problems(file, split=split, subset=subset):
        if max_context_chars is not None:
            context = cut_report(problem.query.question, problem.query.context, max_context_chars)
            problem = replace(problem, query=replace(problem.query, context=context))
        line = json.dumps(problem_to_row(problem), ensure_ascii=False, default=str)
        # UTF-8 whatever the locale; half a surrogate pair goes back out as the JSON escape that it came in as.
        sys.stdout.buffer.write(f"{line}\n".encode(errors="backslashreplace"))
