"""`rlprm prm`: a PRM's life cycle."""

import json
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import rlprm
from rlprm.cli.common import TAKES_OVERRIDES, AsJson, ContextOption, Encoding, encoding_override, working
from rlprm.config.resolve import nest, parse_overrides
from rlprm.errors import UserError, writing
from rlprm.settings import validate
from rlprm.types import Trace

app = typer.Typer(no_args_is_help=True, help="Label steps, and train, measure and serve process reward models.")

_SCORER = "A PRM's folder or its run's, a server's URL, or a YAML file with the keys of a recipe's `prm`."
_TRACES = "Labels, or rows of `question` and `steps` or `response`."
Labels = Annotated[Path, typer.Argument(help="Step labels: ours, or ProcessBench's, PRM800K's, TRL's and others.")]
Prm = Annotated[str, typer.Option(help=_SCORER)]
Knowledge = Annotated[str | None, typer.Option(help="A knowledge base: a file, or a folder of documents.")]
Neutral = Annotated[Literal["right", "wrong", "skip"], typer.Option(help="What PRM800K's rating 0 counts as.")]

_NEUTRAL = {"right": True, "wrong": False, "skip": None}


@app.command(context_settings=TAKES_OVERRIDES)
def label(
    context: typer.Context,
    source: Annotated[str, typer.Argument(help="Questions with answers; or a recipe, for its policy and data.")],
    out: Annotated[Path, typer.Option(help="A JSON Lines file. If it has the start of this work, that goes on.")],
    split: Annotated[str, typer.Option(help="Of a recipe's data: train, validation or eval.")] = "train",
    knowledge: Knowledge = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Sample solutions and label their steps. Settings follow, as in `--model NAME --method consensus`."""
    overrides = parse_overrides(context.args) | encoding_override(split, encoding)
    with working() as show:
        from rlprm.pipeline.prm import training

        show(training.label(source, out, split, knowledge, overrides))


@app.command(context_settings=TAKES_OVERRIDES)
def train(
    context: typer.Context,
    labels: Labels,
    out: Annotated[Path, typer.Option(help="A new folder for the PRM.")],
    also: Annotated[list[Path] | None, typer.Option(help="A further file of labels. It can be repeated.")] = None,
    kind: Annotated[
        Literal["classifier", "judge", "agent"],
        typer.Option(help="A judge reasons first; an agent chooses when to search."),
    ] = "classifier",
    knowledge: Knowledge = None,
    neutral: Neutral = "right",
    encoding: Encoding = "utf-8",
) -> None:
    """Train a PRM on step labels. Settings follow, as in `--backbone NAME --lora.r 16`."""
    with working() as show:
        from rlprm.pipeline.prm import training

        files = [labels, *(also or ())]
        show(training.train(files, out, kind, knowledge, _NEUTRAL[neutral], encoding, parse_overrides(context.args)))


@app.command("eval")
def evaluate(
    labels: Labels,
    prm: Annotated[str | None, typer.Option(help=_SCORER)] = None,
    scores: Annotated[Path | None, typer.Option(help="In place of --prm: JSON Lines with `id` and `scores`.")] = None,
    knowledge: Knowledge = None,
    sheet: Annotated[
        Path | None, typer.Option(help="Measure against its marks. --encoding then applies to it.")
    ] = None,
    calibrate_on: Annotated[
        Path | None, typer.Option(help="Other labels: calibrate on them first, and save it.")
    ] = None,
    calibration: Annotated[Literal["temperature", "platt", "isotonic"], typer.Option()] = "platt",
    threshold: Annotated[float, typer.Option(min=0, max=1, help="A step that scores less is called wrong.")] = 0.5,
    plot: Annotated[Path | None, typer.Option(help="Draw the reliability plot in this file.")] = None,
    neutral: Neutral = "right",
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Measure a PRM: ProcessBench's F1, step AUROC, ECE and Brier, and solutions' AUROC within a question."""
    if (prm is None) == (scores is None) or (scores and (knowledge or calibrate_on)):
        raise UserError("Give either --prm or --scores. Only --prm takes --knowledge and --calibrate-on.")
    with working():
        from rlprm.labelling.files import read_labels, read_sheet
        from rlprm.metrics import solutions, steps
        from rlprm.pipeline.prm import scoring

        read = partial(read_labels, neutral=_NEUTRAL[neutral], encoding=None if sheet else encoding)
        traces = read_sheet(sheet, read(labels, need_labels=False), encoding) if sheet else read(labels)
        if scores:
            scored = scoring.given_scores(scores, traces, partial=sheet is not None)
        else:
            from rlprm.config.scorers import scorer_spec

            spec = scorer_spec(str(prm), knowledge=knowledge)
            others = calibrate_on and read(calibrate_on)
            scorer = spec.open()
            if others:
                scoring.calibrate(scorer, spec.path, calibration, others, measured_on=traces)
            scored = scoring.scored_by(scorer, traces)
        metrics = steps.evaluate(scored, threshold, whole_traces=not sheet)
        metrics |= scoring.agreement(traces) if sheet else solutions.evaluate_solutions([*scoring.solutions(scored)])
    print(json.dumps(metrics) if as_json else scoring.describe_metrics(metrics))
    if plot:
        from rlprm.experiments.report import charts, document

        figure = charts.reliability({"measured": metrics["reliability"]}, "Right steps (%)")
        document.write_chart(document.Chart("reliability", "", figure), plot)


@app.command()
def score(
    prm: Prm,
    file: Annotated[Path | None, typer.Argument(help=_TRACES)] = None,
    question: Annotated[str | None, typer.Option(help="In place of a file.")] = None,
    step: Annotated[list[str] | None, typer.Option(help="With --question: one for each step.")] = None,
    context: ContextOption = "",
    knowledge: Knowledge = None,
    encoding: Encoding = "utf-8",
    as_json: AsJson = False,
) -> None:
    """Print each step with its score and its evidence. The output of --json suits `prm eval --scores`."""
    if (file is None) != bool(question and step) or (file and (question or step or context)):
        raise UserError("Give a file, or else --question and at least one --step.")
    with working() as show:
        from rlprm.pipeline.prm.scoring import describe_verdict, verdicts_of
        from rlprm.tasks.readers.attachments import ContextSource

        if file:
            traces = {item.id: item.trace for item in rlprm.read_labels(file, need_labels=False, encoding=encoding)}
        else:
            traces = {"1": Trace(ContextSource.read(context).query(question or ""), tuple(step or ()))}
        verdicts = verdicts_of(rlprm.load_scorer(prm, knowledge=knowledge), list(traces.values()))
        for (name, trace), verdict in zip(traces.items(), verdicts, strict=True):
            row = {"id": name, **(asdict(verdict) if verdict else {"scores": None})}
            show(json.dumps(row) if as_json else describe_verdict(trace, verdict))


@app.command()
def select(
    file: Annotated[Path, typer.Argument(help=_TRACES)],
    prm: Prm,
    top: Annotated[int, typer.Option(min=1, help="How many to keep, at most one for each question.")] = 1000,
    total: Annotated[
        Literal["min", "product", "last", "mean", "geometric_mean", "mean_and_trajectory"], typer.Option()
    ] = "mean_and_trajectory",
    knowledge: Knowledge = None,
    encoding: Encoding = "utf-8",
) -> None:
    """Print the best traces as problems with gold steps, for a warm start or other supervised training."""
    with working():
        from rlprm.labelling.labeller import best_traces
        from rlprm.tasks.readers import problem_to_row

        traces = rlprm.read_labels(file, need_labels=False, encoding=encoding)
        chosen = best_traces(traces, rlprm.load_scorer(prm, knowledge=knowledge), total, top)
        print(f"Kept {len(chosen)} of {len(traces)} traces.")
    for problem in chosen:
        print(json.dumps(problem_to_row(problem)))


@app.command()
def sheet(
    labels: Labels,
    out: Annotated[Path, typer.Option(help="A new CSV file.")],
    steps: Annotated[int, typer.Option(min=1, help="How many to sample, at most one from each trace.")] = 200,
    seed: int = 0,
    encoding: Encoding = "utf-8",
) -> None:
    """Export a blind sheet of steps for your analysts to mark. `prm eval --sheet` reads it back."""
    from rlprm.labelling.files import blind_sheet

    text = blind_sheet(rlprm.read_labels(labels, need_labels=False, encoding=encoding), steps, seed)
    with writing(out, "Choose another --out."), out.open("xb") as file:
        file.write(text.encode("utf-8-sig", errors="replace"))  # the mark is for Excel
    print(f"Wrote {out}. When it is filled in: rlprm prm eval {labels} --sheet {out} --prm PRM")


@app.command(context_settings=TAKES_OVERRIDES)
def serve(
    context: typer.Context,
    prm: Annotated[str, typer.Argument(help=_SCORER)],
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8321,
    knowledge: Knowledge = None,
) -> None:
    """Score over HTTP. If RLPRM_TOKEN is set, clients must send it. It takes `--limits.*` and `--placement.*`."""
    settings: dict[str, Any] = nest(parse_overrides(context.args))
    with working() as show:
        from rlprm.config.scorers import TOKEN_VARIABLE, scorer_spec
        from rlprm.serving import Limits, bind, make_app, run_server

        limits = validate(Limits, settings.pop("limits", {}), "--limits")
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        spec = scorer_spec(prm, knowledge=knowledge, **settings)
        listener, url = bind(host, port, has_token=bool(token))
        service = make_app(spec.open(), limits, token)
        listener.listen()
        show(f"Serving on {url}")
        run_server(service, listener)
