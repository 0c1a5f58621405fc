"""`rlprm search` and `rlprm eval`: a frozen policy's accuracy, guided or alone."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rlprm.cli.common import Encoding, Report, encoding_override, working
from rlprm.errors import UserError

Resume = Annotated[bool, typer.Option("--resume", help="Go on from the answers in output_dir.")]
Data = Annotated[str | None, typer.Option(help="Questions with answers, in place of the recipe's evaluation sets.")]

_DEFAULT_RECIPE = "fin_search"
_DEFAULT_SAMPLES = 8


def search(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A recipe, a finished run, a model or an adapter.")] = _DEFAULT_RECIPE,
    data: Data = None,
    encoding: Encoding = "utf-8",
    question: Annotated[str | None, typer.Option(help="Answer this alone, and show the steps behind it.")] = None,
    report: Report = "",
    resume: Resume = False,
) -> None:
    """Steer a frozen policy with a step scorer. Recipe keys can be overridden, as in `--search.n 64`."""
    from rlprm.config.resolve import parse_overrides

    flags = list(context.args)
    if source.startswith("--"):  # with no recipe named, the first override lands here
        source, flags = _DEFAULT_RECIPE, [source, *flags]
    if question is None:
        if report:
            raise UserError("--context goes with --question.")
        return run_search(source, data, encoding, parse_overrides(flags), resume)
    if data or resume or not question.strip():
        raise UserError("--question needs some text, and takes neither --data nor --resume.")
    overrides = parse_overrides(flags)
    with working():
        from rlprm.pipeline.contexts import ContextSource

        reports = ContextSource.read(report)

        from rlprm.pipeline.loading import read_policy
        from rlprm.pipeline.search.run import SearchJob, answer_question

        subject, _ = read_policy(source, {"data.eval": None} | overrides)
        query = reports.query(question, subject.recipe.data.evidence, subject.recipe.data.max_context_chars)
        trail = answer_question(SearchJob.of(subject), query)
    return print(trail)


def evaluate(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="A model, an adapter, a finished run or one of its folders, a recipe.")],
    data: Data = None,
    encoding: Encoding = "utf-8",
    samples: Annotated[int | None, typer.Option(min=0, help="For pass@k and the vote: 8, or 0 for neither.")] = None,
    resume: Resume = False,
) -> None:
    """Measure greedy accuracy, pass@k and the majority vote. Recipe keys can follow, as in `--output_dir out`."""
    from rlprm.config.resolve import parse_overrides

    settings = {}
    if samples is not None or not resume or not Path(source, "answers.jsonl").exists():
        samples = _DEFAULT_SAMPLES if samples is None else samples
        methods = ["greedy", "majority"] if samples else ["greedy"]
        settings = {"search.methods": methods, "search.n": samples or 1, "search.curve": []}
    run_search(source, data, encoding, settings | parse_overrides(context.args), resume)


def run_search(source: str, data: str | None, encoding: str, overrides: dict[str, Any], resume: bool) -> None:
    with working():
        from rlprm.pipeline.loading import read_policy
        from rlprm.pipeline.search import run
        from rlprm.pipeline.search.run import SearchJob

        flags = ({"data.eval": data} if data else {}) | encoding_override("eval", encoding)
        subject, file = read_policy(source, flags | overrides)
        table = run.run_search(SearchJob.of(subject), file, resume)
    print(table)
