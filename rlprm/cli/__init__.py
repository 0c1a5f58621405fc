"""The `rlprm` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import errno
import io
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from rlprm.cli import data, experiments, policy, prm, ship
from rlprm.cli.common import TAKES_OVERRIDES
from rlprm.errors import LESS_MEMORY, RunError, UserError

_MORE_SPACE = "Free some space. Then a run or a search goes on with --resume, and any other command is given again."

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=TAKES_OVERRIDES)(policy.train)
app.command("eval", context_settings=TAKES_OVERRIDES)(policy.evaluate)
app.command(context_settings=TAKES_OVERRIDES)(policy.search)
app.command(context_settings=TAKES_OVERRIDES)(experiments.ablate)
app.command(context_settings=TAKES_OVERRIDES)(experiments.audit)
app.command()(experiments.report)
app.command()(ship.export)
app.command(context_settings=TAKES_OVERRIDES)(ship.answer)
app.command(context_settings=TAKES_OVERRIDES)(ship.serve)
app.command()(policy.init)
app.command()(data.grade)
app.add_typer(data.app, name="data")
app.add_typer(prm.app, name="prm")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False) -> None:
    """RL training of reasoning models with process rewards."""
    if version:
        print(f"rlprm {metadata.version('rlprm')}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. A user's mistake is reported on stderr, without a traceback, and exits with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a character of someone's text
    try:
        app(arguments, prog_name="rlprm")
    except Exception as error:
        message, status = _explain(error)
        print(message, file=sys.stderr)
        sys.exit(status)
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # typer handles a pipe that closes during a command, but not one found closed after it
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explain(error: Exception) -> tuple[str, int]:
    """The message and the exit status. An error that is none of these kinds is a bug, and keeps its traceback."""
    if isinstance(error, UserError):
        return f"Error: {error}", 2
    if isinstance(error, RunError):
        return f"Stopped: {error}", error.status
    # torch has a class for it on GPUs, and only a message on CPUs. safetensors has its own class for a full disk.
    if type(error).__name__.endswith("MemoryError") or "DefaultCPUAllocator: can't allocate" in str(error):
        return f"Stopped: out of memory. {LESS_MEMORY}\n{error}".strip(), 1
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return f"Stopped: the disk is full. {_MORE_SPACE}\n{error}", 1
    raise error
