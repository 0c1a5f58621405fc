"""The `rlprm` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import os
import sys
from importlib import metadata
from typing import Annotated

import typer

from rlprm.cli import data, experiments, policy, prm
from rlprm.cli.common import TAKES_OVERRIDES
from rlprm.errors import LESS_MEMORY, RunError, UserError, is_out_of_memory, is_out_of_space

_MORE_SPACE = "Free some space. Then a run or a search goes on with --resume, and any other command is given again."

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=TAKES_OVERRIDES)(policy.train)
app.command("eval", context_settings=TAKES_OVERRIDES)(policy.evaluate)
app.command(context_settings=TAKES_OVERRIDES)(policy.search)
app.command(context_settings=TAKES_OVERRIDES)(experiments.ablate)
app.command(context_settings=TAKES_OVERRIDES)(experiments.audit)
app.command()(experiments.report)
app.command()(policy.init)
app.command()(data.grade)
app.add_typer(data.app, name="data")
app.add_typer(prm.app, name="prm")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"rlprm {metadata.version('rlprm')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """RL training of reasoning models with process rewards."""


def main(arguments: list[str] | None = None) -> None:
    """Runs a command. A user's mistake is reported on stderr, without a traceback, and exits with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack a character of someone's text
    try:
        app(arguments, prog_name="rlprm")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except RunError as error:
        print(f"Stopped: {error}", file=sys.stderr)
        sys.exit(error.status)
    except Exception as error:
        if is_out_of_memory(error):
            print(f"Stopped: out of memory. {LESS_MEMORY}\n{error}".strip(), file=sys.stderr)
        elif is_out_of_space(error):
            print(f"Stopped: the disk is full. {_MORE_SPACE}\n{error}", file=sys.stderr)
        else:
            raise
        sys.exit(1)
    finally:
        _flush_stdout()


def _flush_stdout() -> None:
    """Typer handles a pipe that closes during a command; this handles one found closed after it."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
