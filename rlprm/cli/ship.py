"""`rlprm export`, `answer` and `serve`, which put a trained policy to use."""

import json
import os
from pathlib import Path
from typing import Annotated, Literal

import typer
from tqdm.auto import tqdm

from rlprm.cli.common import Encoding, working
from rlprm.cli.data import Columns, Decimal, Documents, Sheet, column_map
from rlprm.config.resolve import nest, parse_overrides
from rlprm.settings import validate

Policy = Annotated[str, typer.Argument(help="An export, a finished run or one of its folders, or a model.")]
Prm = Annotated[str | None, typer.Option(help="A PRM's folder or URL, in place of the policy's own.")]


def export(
    run: Annotated[str, typer.Argument(help="A finished run, or its best/ or one of its checkpoints.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"], typer.Option(help="Half precision rounds away part of an adapter.")
    ] = "float32",
) -> None:
    """Write a policy's merged weights, tokenizer, prompt and tool settings, PRM and model card to one folder."""
    with working() as show:
        from rlprm.pipeline.ship.export import export

        show(export(run, out, dtype))


def answer(
    context: typer.Context,
    source: Policy,
    questions: Annotated[str, typer.Argument(help="A spreadsheet, or any other dataset. It needs no answers.")],
    out: Annotated[Path | None, typer.Option(help="A new .csv or .jsonl file. By default JSON is printed.")] = None,
    samples: Annotated[int, typer.Option(min=1, max=1024, help="Above 1, the PRM or the majority chooses.")] = 1,
    prm: Prm = None,
    column: Columns = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    encoding: Encoding = "utf-8",
    documents: Documents = None,
) -> None:
    """Answer new questions, with each step's score and evidence. Recipe keys can follow."""
    with working() as show:
        from rlprm.tasks.readers import Reading, read_source

        reading = {"sheet": sheet, "decimal": decimal, "encoding": encoding, "documents": documents}
        reading |= {"columns": column_map(column) | {"answer": None}}  # type: ignore[dict-item]
        problems = read_source(questions, validate(Reading, reading, questions))

        from rlprm.config.scorers import scorer_spec
        from rlprm.pipeline.ship.answers import Answerer, check_destination, write_answers
        from rlprm.pipeline.trained import load_trained

        if out:
            check_destination(out := out.expanduser())
        job = load_trained(source, parse_overrides(context.args), with_data=False)
        answerer = Answerer(job, scorer_spec(prm) if prm else None)
        found = answerer.answer(answerer.shortened(problems), samples)
        answers = tqdm(found, "Answering", len(problems), unit="question", delay=2)
        if out:
            write_answers(answers, out)
            show(f"Wrote {len(problems)} answers to {out}.")
        for each in () if out else answers:
            show(json.dumps(each))


def serve(
    context: typer.Context,
    source: Policy,
    host: str = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8322,
    prm: Prm = None,
) -> None:
    """Answer over HTTP, as OpenAI's chat API does. If RLPRM_TOKEN is set, clients must send it as their key."""
    overrides = parse_overrides(context.args)
    with working() as show:
        from rlprm.config.scorers import TOKEN_VARIABLE, scorer_spec
        from rlprm.pipeline.ship.answers import Answerer
        from rlprm.pipeline.ship.chat import make_chat_app
        from rlprm.pipeline.trained import load_trained
        from rlprm.serving import Limits, bind, run_server

        own = {key: overrides.pop(key) for key in list(overrides) if key.startswith("limits.")}
        limits = validate(Limits, nest(own).get("limits", {}), "--limits")
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
        job = load_trained(source, overrides, with_data=False)
        listener, url = bind(host, port, has_token=bool(token))
        answerer = Answerer(job, scorer_spec(prm) if prm else None)
        service = make_chat_app(answerer, Path(source).resolve().name, limits, token)
        listener.listen()
        show(f"Serving on {url}/v1")
        run_server(service, listener)
