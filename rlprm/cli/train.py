"""`rlprm train`: run a recipe."""

from contextlib import ExitStack
from typing import Annotated

import typer

from rlprm.cli.common import working
from rlprm.errors import UserError


def train(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(help="A recipe's path, or a bundled recipe's name such as fin_grpo.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and print the recipe; load no weights.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint in output_dir.")] = False,
    config_file: Annotated[
        str | None, typer.Option("--config_file", help="With --dry-run: plan for GPUs under this accelerate config.")
    ] = None,
    num_processes: Annotated[
        int | None, typer.Option("--num_processes", min=1, help="With --dry-run: plan for this many GPUs.")
    ] = None,
) -> None:
    """Run a recipe. Any of its keys can be overridden, as in `--trainer.max_steps 10`."""
    from rlprm.pipeline.resolve import parse_overrides, read_recipe

    if (config_file or num_processes) and not dry_run:
        raise UserError("--config_file and --num_processes go before the recipe, as options of `accelerate launch`.")
    # Read before torch is imported, so that a missing file or bad YAML is reported at once.
    fields, places = read_recipe(recipe, parse_overrides(context.args))
    with working(), ExitStack() as watch:
        from rlprm.pipeline.job import prepare
        from rlprm.pipeline.run import run
        from rlprm.runs.watchdog import watching_other_ranks

        job = prepare(fields, places, lambda: watch.enter_context(watching_other_ranks()))
        report = job.describe(config_file, num_processes) if dry_run else run(job, resume)
    if report and job.args.process_index == 0:
        print(report)
