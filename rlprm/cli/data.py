"""`rlprm data`: commands on datasets."""

import json
import sys
from dataclasses import asdict
from typing import Annotated, Any

import typer

from rlprm.cli.common import AsJson, Encoding, working
from rlprm.errors import UserError
from rlprm.types import Problem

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
        int | None, typer.Option(min=0, help="Cut each report to the passages that its question needs.")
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
    with working():
        from rlprm.config.paths import is_recipe
        from rlprm.pipeline.data_check import DataCheck, recipe_sets

        if not any(map(is_recipe, files)):
            sets, own_model = {file: _read(file, column, **reading, encoding=encoding) for file in files}, None
        elif len(files) > 1 or column or encoding != "utf-8" or any(reading.values()):
            raise UserError("A recipe names its own data, and how to read it. Give it alone.")
        else:
            sets, own_model = recipe_sets(files[0])
        found = DataCheck.of(sets, model or own_model)
    print(json.dumps(asdict(found)) if as_json else found.describe())


def _read(file: str, columns: list[str] | None, **reading: Any) -> list[Problem]:
    from rlprm.tasks.readers import read_problems

    pairs = [pair.partition("=") for pair in columns or ()]
    if odd := [role for role, has_name, _ in pairs if not has_name]:
        raise UserError(f"Cannot read --column {odd[0]}. Write ROLE=NAME, as in answer=Ruling.")
    mapping = {role.strip().lower(): None if name in ("", "null") else name for role, _, name in pairs}
    return read_problems(file, columns=mapping, **reading)
