"""What the commands that load models share."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer

from rlprm.runs.machine import lift_default_thread_limit

RecipeName = Annotated[str, typer.Argument(help="A recipe's path, or a bundled recipe's name such as fin_grpo.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ContextOption = Annotated[str, typer.Option("--context", help="For --question: as text, a file or a folder.")]
Encoding = Annotated[str, typer.Option(help="The encoding of the questions or labels, such as cp1252 or utf-16.")]
TAKES_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}


def encoding_override(split: str, encoding: str) -> dict[str, str]:
    """--encoding as a recipe's key. The default leaves the recipe's own setting."""
    return {} if encoding == "utf-8" else {f"data.{split}.encoding": encoding}


@contextmanager
def working() -> Iterator[Callable[[str | None], None]]:
    """Logs go to stderr, and so does what libraries print, some as they are imported.

    stdout is for results, which the function that this yields prints.
    """
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:  # a file may be read for each split, and for each arm
        is_repeated = record.levelno == logging.WARNING and record.getMessage() in said
        said.add(record.getMessage())
        return not is_repeated

    lift_default_thread_limit()
    logger = logging.getLogger("rlprm")
    handler = logging.StreamHandler()
    handler.addFilter(is_news)
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    stdout = sys.stdout
    with redirect_stdout(sys.stderr):
        yield lambda result: print(result, file=stdout, flush=True) if result else None
