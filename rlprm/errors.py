"""The errors that commands report without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

LESS_MEMORY = (
    "Lower trainer.per_device_train_batch_size, per_device_eval_batch_size or max_completion_length; cut contexts with "
    "data.max_context_chars; or use LoRA, a smaller model or ZeRO-3. `rlprm train --dry-run` shows what takes the most."
)


class UserError(ValueError):
    """Bad input. The message names the file, row or key, and the remedy; commands print it and exit with 2."""


class RunError(Exception):
    """A run cannot go on, though its input is sound. The message says what is kept; commands exit with `status`."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class StoppedError(RunError):
    """Every rank has stopped together, on request."""


@contextmanager
def naming(where: object, remedy: str = "") -> Iterator[None]:
    """Puts `where` before the message of any `UserError`, and a `remedy` after it."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{where}: {error} {remedy}".rstrip()) from None


@contextmanager
def writing(path: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {path}: {error.strerror}. {remedy}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else the choices."""
    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}." if 0 < len(choices) <= 20 else "Check its spelling."
