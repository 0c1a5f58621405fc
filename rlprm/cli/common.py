"""What the commands that load models share."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer

RecipeName = Annotated[str, typer.Argument(help="A recipe's path, or a bundled recipe's name such as fin_grpo.")]
TAKES_OVERRIDES = {"allow_extra_args": True, "ignore_unknown_options": True}


@contextmanager
def working() -> Iterator[None]:
    """Logs go to stderr, and so does what libraries print, some as they are imported: stdout is for results."""
    from rlprm.runs.threads import lift_default_thread_limit

    lift_default_thread_limit()
    logger = logging.getLogger("rlprm")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    with redirect_stdout(sys.stderr):
        yield
