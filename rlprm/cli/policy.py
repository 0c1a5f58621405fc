"""`rlprm train`, `search` and `eval`, which train, steer and measure a policy; and `rlprm init`."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from rlprm.cli.common import ContextOption, Encoding, RecipeName, encoding_override, working
from rlprm.cli.experiments import ablate
from rlprm.config.resolve import parse_overrides, read_recipe
from rlprm.errors import UserError, writing
from rlprm.files.text import BUNDLED

Resume = Annotated[bool, typer.Option("--resume", help="Go on from the answers in output_dir.")]
Data = Annotated[str | None, typer.Option(help="Questions with answers, in place of the recipe's evaluation sets.")]

_DEFAULT_RECIPE = "fin_search"
_DEFAULT_SAMPLES = 8
_PATTERNS = ("recipes/*.yaml", "rewards/*.*", "trainers/*.*", "launch/*.yaml", "launch/slurm*.sh")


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
    if (config_file or num_processes) and not dry_run:
        raise UserError("--config_file and --num_processes go before the recipe, as options of `accelerate launch`.")
    # Read before torch is imported, so that a missing file or bad YAML is reported at once.
    fields, paths = read_recipe(recipe, parse_overrides(context.args))
    if fields.get("ablation") is not None:  # `accelerate launch` comes here with every recipe
        ablate(context, recipe, dry_run)
    elif fields.get("search") is None and fields.get("rlag") is None:
        with working() as show, ExitStack() as watch:
            from rlprm.pipeline.train.rl import prepare, run
            from rlprm.runs.ranks import watching_other_ranks

            job = prepare(fields, paths, lambda: watch.enter_context(watching_other_ranks()), resume=resume)
            printed = job.describe(config_file, num_processes) if dry_run else run(job)
            show(printed if job.args.process_index == 0 else None)
    elif config_file or num_processes:
        raise UserError("Memory is planned only for GRPO and PPO. Leave out --config_file and --num_processes.")
    else:
        with working() as show:
            from rlprm.pipeline.loading import load_recipe
            from rlprm.pipeline.search.run import SearchJob
            from rlprm.pipeline.train.rlag import RlagJob

            loaded = load_recipe(recipe, parse_overrides(context.args), resume=resume)
            checked = RlagJob(loaded) if loaded.recipe.rlag else SearchJob(loaded)
            show(loaded.dry_run() if dry_run else checked.run())


def search(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A recipe, a finished run, a model or an adapter.")] = _DEFAULT_RECIPE,
    data: Data = None,
    question: Annotated[str | None, typer.Option(help="Answer this alone, and show the steps behind it.")] = None,
    text: ContextOption = "",
    resume: Resume = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Steer a frozen policy with a step scorer. Recipe keys can be overridden, as in `--search.n 64`."""
    flags = list(context.args)
    if source.startswith("--"):  # with no recipe named, the first override lands here
        source, flags = _DEFAULT_RECIPE, [source, *flags]
    overrides = parse_overrides(flags)
    if question is None:
        if text:
            raise UserError("--context goes with --question.")
        return _run_search(source, data, encoding, overrides, resume)
    if data or resume or not question.strip():
        raise UserError("--question needs some text, and takes neither --data nor --resume.")
    with working() as show:
        from rlprm.tasks.readers.attachments import ContextSource

        given = ContextSource.read(text)  # before torch is imported, so that a wrong path is reported at once

        from rlprm.pipeline.search.run import SearchJob
        from rlprm.pipeline.trained import load_trained

        job = load_trained(source, {"data.eval": None} | overrides)
        query = given.query(question, job.recipe.data.evidence, job.recipe.data.max_context_chars)
        return show(SearchJob(job).answer(query))


def evaluate(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A model, an adapter, a finished run or one of its folders, a recipe.")],
    data: Data = None,
    samples: Annotated[int | None, typer.Option(min=0, help="For pass@k and the vote: 8, or 0 for neither.")] = None,
    resume: Resume = False,
    encoding: Encoding = "utf-8",
) -> None:
    """Measure greedy accuracy, pass@k and the majority vote. Recipe keys can follow, as in `--output_dir out`."""
    settings = {}
    if samples is not None or not resume or not Path(source, "answers.jsonl").exists():
        samples = _DEFAULT_SAMPLES if samples is None else samples
        methods = ["greedy", "majority"] if samples else ["greedy"]
        settings = {"search.methods": methods, "search.n": samples or 1, "search.curve": []}
    _run_search(source, data, encoding, settings | parse_overrides(context.args), resume)


def _run_search(source: str, data: str | None, encoding: str, overrides: dict[str, Any], resume: bool) -> None:
    flags = ({"data.eval": data} if data else {}) | overrides | encoding_override("eval", encoding)
    with working() as show:
        from rlprm.pipeline.search.run import SearchJob
        from rlprm.pipeline.trained import load_trained

        show(SearchJob(load_trained(source, flags, resume)).run())


def init(folder: Annotated[Path, typer.Argument(help="Where to put them; nothing there is overwritten.")]) -> None:
    """Copy the recipes, presets and launch configs into a folder."""
    files = [path.relative_to(BUNDLED) for pattern in _PATTERNS for path in sorted(BUNDLED.glob(pattern))]
    if taken := [file for file in files if (folder / file).exists()]:
        raise UserError(f"{folder / taken[0]} exists already. Choose another folder.")
    with writing(folder, "Choose another folder."):
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(BUNDLED / file, folder / file)
    print(f"Copied {len(files)} files. Next: accelerate launch {folder / 'recipes' / 'fin_grpo.yaml'}")
