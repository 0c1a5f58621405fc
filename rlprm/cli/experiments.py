"""`rlprm ablate`, `rlprm audit` and `rlprm report`: comparing signals."""

from pathlib import Path
from typing import Annotated

import typer

from rlprm.cli.common import RecipeName, working
from rlprm.config.resolve import parse_overrides
from rlprm.errors import UserError
from rlprm.settings import DEFAULT_EMBEDDER


def ablate(
    context: typer.Context,
    recipe: RecipeName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the runs; load no weights.")] = False,
    pilot: Annotated[bool, typer.Option("--pilot", help="Run each arm briefly, and project the study's cost.")] = False,
    config_file: Annotated[str | None, typer.Option("--config_file", help="An accelerate config for each run.")] = None,
    devices: Annotated[list[str] | None, typer.Option(help="GPUs for a worker, like 0,1. Repeat it for more.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Runs at a time, which share the cores.")] = 1,
    arm: Annotated[list[str] | None, typer.Option(help="Run only this arm, and no audit. It can be repeated.")] = None,
    results: Annotated[Path | None, typer.Option(help="The CSV of results, if not in the study's folder.")] = None,
) -> None:
    """Train each arm of a recipe on each seed, and compare them. Run it again to go on after an interruption."""
    with working():
        from rlprm.experiments.ablation.design import Design
        from rlprm.experiments.ablation.runner import Launcher
        from rlprm.experiments.ablation.study import Study
        from rlprm.experiments.audit.auditor import Plan

        launcher, overrides = Launcher(config_file, devices or (), workers), parse_overrides(context.args)
        study = Study(Design(recipe, overrides), results, arm or ())
        text = study.describe()
        if study.design.base.get("audit") is not None:
            audit_plan = Plan(recipe, overrides, study.jobs)  # checked even if it is left for later
            if not pilot and study.needs_audit():
                text += "\n" + audit_plan.describe()
        if not dry_run:
            print(text)
            text = study.run_pilot(launcher) if pilot else study.run(launcher)
    print(text)


def audit(
    context: typer.Context,
    recipe: RecipeName,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the signals; load no weights.")] = False,
) -> None:
    """Measure how well each reward's step credit matches a reference, and what hacks would earn, without any RL."""
    with working():
        from rlprm.experiments.audit.auditor import Plan, run_audit

        plan = Plan(recipe, parse_overrides(context.args))
        folder = None if dry_run else run_audit(plan)
    return report(folder) if folder else print(plan.describe())


def report(
    path: Annotated[Path, typer.Argument(help="The folder of a run, an audit or an ablation; or an ablation's CSV.")],
    out: Annotated[Path | None, typer.Option(help="The folder to write; by default report/, inside the other.")] = None,
    figure: Annotated[
        Path | None, typer.Option(help="Draw accuracy against cost, as SVG, PNG or PDF; without --out, only that.")
    ] = None,
    diversity: Annotated[bool, typer.Option("--diversity", help="First sample a run before and after RL.")] = False,
    prompts: Annotated[int, typer.Option(min=1, help="With --diversity: how many of each domain.")] = 24,
    embedder: Annotated[str, typer.Option(help="With --diversity: for sentence-transformers.")] = DEFAULT_EMBEDDER,
) -> None:
    """Write one self-contained HTML page, with Markdown and CSV beside it, and print the finding."""
    with working():
        from rlprm.experiments.report import report_on
        from rlprm.experiments.report.document import as_text, write_chart, write_report

        if diversity:
            from rlprm.experiments.diversity import measure_diversity
            from rlprm.runs.folder import RunFolder

            measure_diversity(RunFolder(path.resolve()), prompts, embedder)
        document = report_on(path)
    if figure:
        if not (charts := [chart for chart in document.charts if chart.name == "cost"]):
            raise UserError(f"{path} has no accuracy to draw against cost. Leave out --figure.")
        write_chart(charts[0], figure)
        print(f"Figure: {figure}")
        if not out:
            return
    page = write_report(document, out or (path / "report" if path.is_dir() else path.with_name(f"{path.stem}_report")))
    print(f"{as_text(document)}\nReport: {page}")
