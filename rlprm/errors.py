"""The errors that commands report without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input. The message names the file, row or key, and the remedy; commands print it and exit with 2."""


class RunError(Exception):
    """A run cannot go on, though its input is sound. The message says what is kept; commands exit with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class StoppedError(RunError):
    """Every rank has stopped together, on request."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else the choices."""
    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if 0 < len(choices) <= 20 else "Check its spelling."
