"""`rlprm data` and `rlprm grade`: commands on datasets."""

import json
import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import rlprm
from rlprm.cli.common import AsJson, Encoding, working
from rlprm.config.resolve import is_recipe
from rlprm.errors import UserError
from rlprm.files.records import Record, read_records
from rlprm.types import Answer, Problem

app = typer.Typer(no_args_is_help=True, help="Work with datasets.")

_DATASET = "A CSV, TSV, xlsx, JSON, JSON Lines or Parquet file, or a Hugging Face dataset's name or folder."
Split = Annotated[str | None, typer.Option(help="The split of a Hugging Face dataset.")]
Subset = Annotated[str | None, typer.Option(help="The subset (configuration) of a Hugging Face dataset.")]
Columns = Annotated[
    list[str] | None, typer.Option(help="The column that plays a role, as in answer=Ruling. It can be repeated.")
]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]
Decimal = Annotated[str | None, typer.Option(help="A spreadsheet's decimal mark: . or ,")]
Documents = Annotated[str | None, typer.Option(help="The folder of the files that rows name, if it is not nearby.")]


@app.command()
def convert(
    file: Annotated[str, typer.Argument(help=_DATASET)],
    split: Split = None,
    subset: Subset = None,
    column: Columns = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    encoding: Encoding = "utf-8",
    documents: Documents = None,
    max_context_chars: Annotated[
        int | None, typer.Option(min=0, help="Cut each context to the passages that its question needs.")
    ] = None,
) -> None:
    """Print a dataset of any supported format as JSON Lines: id, question, context, answer and the rest."""
    from rlprm.tasks.readers import problem_to_row

    reading = {"split": split, "subset": subset, "sheet": sheet, "decimal": decimal, "documents": documents}
    for problem in _read(file, column, **reading, encoding=encoding, max_context_chars=max_context_chars):
        line = json.dumps(problem_to_row(problem), ensure_ascii=False, default=str)
        # UTF-8 whatever the locale; half a surrogate pair goes back out as the JSON escape that it came in as.
        sys.stdout.buffer.write(f"{line}\n".encode(errors="backslashreplace"))


@app.command()
def check(
    files: Annotated[list[str], typer.Argument(help="Datasets, the one for training first; or else one recipe.")],
    model: Annotated[
        str | None, typer.Option(help="Whose tokenizer to count with; by default the recipe's or the quick start's.")
    ] = None,
    split: Split = None,
    subset: Subset = None,
    column: Columns = None,
    sheet: Sheet = None,
    decimal: Decimal = None,
    encoding: Encoding = "utf-8",
    documents: Documents = None,
    as_json: AsJson = False,
) -> None:
    """Report rows, token lengths, answers that the checker cannot read, duplicates, and overlap between the sets."""
    reading = {"split": split, "subset": subset, "sheet": sheet, "decimal": decimal, "documents": documents}
    with working() as show:
        from rlprm.pipeline.data_check import DataCheck, recipe_sets

        if not any(map(is_recipe, files)):
            sets, own_model = {file: _read(file, column, **reading, encoding=encoding) for file in files}, None
        elif len(files) > 1 or column or encoding != "utf-8" or any(reading.values()):
            raise UserError("A recipe names its own data, and how to read it. Give it alone.")
        else:
            sets, own_model = recipe_sets(files[0])
        found = DataCheck.of(sets, model or own_model)
        show(json.dumps(asdict(found)) if as_json else found.describe())


def _read(file: str, columns: list[str] | None, **reading: Any) -> list[Problem]:
    return rlprm.read_problems(file, columns=column_map(columns), **reading)


def column_map(columns: list[str] | None) -> dict[str, str | None]:
    pairs = [pair.partition("=") for pair in columns or ()]
    if odd := [role for role, has_name, _ in pairs if not has_name]:
        raise UserError(f"Cannot read --column {odd[0]}. Write ROLE=NAME, as in answer=Ruling.")
    return {role.strip().lower(): None if name in ("", "null") else name for role, _, name in pairs}


def grade(
    file: Annotated[
        Path, typer.Argument(help="JSON Lines with `answer` (gold), `response`, and optional `question` and `options`.")
    ],
    encoding: Encoding = "utf-8",
) -> None:
    """Check responses against gold answers, and print the rows with `correct` added."""
    from rlprm.tasks import answers

    for record, arguments in [(record, _graded(record)) for record in read_records(file, encoding)]:
        result = answers.grade(*arguments, question=record.fields.get("question") or "")
        if result.timed_out:
            print(f"{record.where}: the comparison reached its deadline and counts as wrong.", file=sys.stderr)
        print(json.dumps(record.fields | {"correct": result.correct}))


def _graded(record: Record) -> tuple[str, Answer, dict[str, str] | None]:
    """A row's response, gold answer and options."""
    response, gold, options, question = map(record.fields.get, ("response", "answer", "options", "question"))
    spans = gold if isinstance(gold, list) else [gold]
    if not isinstance(response, str) and not _is_filled(response):
        raise _unusable(record, "response", 'the model\'s text, or "" for no response')
    if not spans or not all(map(_is_filled, spans)):
        raise _unusable(record, "answer", "the gold answer: a non-empty string, a number or a list of these")
    if options is not None and not (isinstance(options, dict) and all(map(_is_filled, options.values()))):
        raise _unusable(record, "options", 'an object from letter to text, such as {"A": "cash", "B": "debt"}')
    if not isinstance(question, str | None):
        raise _unusable(record, "question", "a string, or leave it out")
    return str(response), tuple(map(str, spans)), options and {letter: str(text) for letter, text in options.items()}


def _unusable(record: Record, key: str, remedy: str) -> UserError:
    missing = f"missing (the row has {', '.join(record.fields) or 'no keys'})"
    found = json.dumps(record.fields[key])[:40] if key in record.fields else missing
    return UserError(f"{record.where}: '{key}' is {found}. Write {remedy}.")


def _is_filled(value: object) -> bool:
    """Whether it is text that is not blank, or a finite number."""
    is_number = type(value) is int or (isinstance(value, float) and math.isfinite(value))
    return bool(value.strip()) if isinstance(value, str) else is_number
