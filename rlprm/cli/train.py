"""`rlprm train`: run a recipe."""

from contextlib import ExitStack
from typing import Annotated, Any

import typer

from rlprm.cli.common import RecipeName, working
from rlprm.cli.experiments import ablate
from rlprm.config.paths import RecipePaths
from rlprm.errors import UserError


def train(
    context: typer.Context,
    recipe: RecipeName,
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
    from rlprm.config.resolve import parse_overrides, read_recipe

    if (config_file or num_processes) and not dry_run:
        raise UserError("--config_file and --num_processes go before the recipe, as options of `accelerate launch`.")
    # Read before torch is imported, so that a missing file or bad YAML is reported at once.
    fields, paths = read_recipe(recipe, parse_overrides(context.args))
    if fields.get("ablation") is not None:  # `accelerate launch` comes here with every recipe
        ablate(context, recipe, dry_run)
        return
    if fields.get("search") is not None or fields.get("rlag") is not None:
        if config_file or num_processes:
            raise UserError("Memory is planned only for GRPO and PPO. Leave out --config_file and --num_processes.")
        with working():
            printed = _run_without_rl(fields, paths, dry_run, resume)
        if printed:
            print(printed)
        return
    with working(), ExitStack() as watch:
        from rlprm.pipeline.train.job import prepare
        from rlprm.pipeline.train.rl import run
        from rlprm.runs.watchdog import watching_other_ranks

        job = prepare(fields, paths, lambda: watch.enter_context(watching_other_ranks()))
        report = job.describe(config_file, num_processes) if dry_run else run(job, resume)
    if report and job.args.process_index == 0:
        print(report)


def _run_without_rl(fields: dict[str, Any], paths: RecipePaths, dry_run: bool, resume: bool) -> str | None:
    from rlprm.pipeline.loading import LoadedRecipe, as_comments, prompt_lines
    from rlprm.pipeline.search.run import SearchJob, run_search
    from rlprm.pipeline.train.rlag import RlagJob, run_rlag

    subject = LoadedRecipe.of(fields, paths, file := paths.recipes[0])
    job = RlagJob.of(subject) if subject.recipe.rlag else SearchJob.of(subject)
    if dry_run:
        shown = [line for each in subject.data.all[:1] for line in prompt_lines(subject.recipe, subject.tools, each)]
        return as_comments([*shown, *subject.data.notes]) + subject.recipe.to_yaml().rstrip()
    return run_rlag(job, file, resume) if isinstance(job, RlagJob) else run_search(job, file, resume)
