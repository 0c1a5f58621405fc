"""Tells a record's format from its fields, and hands it to that format's reader."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from rlprm.errors import UserError
from rlprm.files.records import Record
from rlprm.tasks.excerpts import with_excerpts
from rlprm.tasks.readers.attachments import with_reports
from rlprm.tasks.readers.convfinqa import read_convfinqa, read_convfinqa_pot
from rlprm.tasks.readers.finqa import read_finqa
from rlprm.tasks.readers.gsm8k import unpack_solution
from rlprm.tasks.readers.medical import is_pubmedqa, read_medqa, read_pubmedqa
from rlprm.tasks.readers.multihop import read_hotpotqa, read_musique
from rlprm.tasks.readers.plain import problem_from_row
from rlprm.tasks.readers.sources import Reading, load_records
from rlprm.tasks.readers.tatqa import read_tatqa
from rlprm.tasks.readers.values import check_step_count
from rlprm.types import Problem
from rlprm.validation import validate


def read_problems(
    source: str | Path,
    *,
    split: str | None = None,
    subset: str | None = None,
    columns: Mapping[str, str | None] | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    documents: str | Path | None = None,
    max_context_chars: int | None = None,
) -> list[Problem]:
    """Every problem in a spreadsheet, a JSON, JSON Lines or Parquet file, or a Hugging Face dataset.

    A row that names a file gets the parts of it that its question needs.
    """
    settings = {"split": split, "subset": subset, "columns": columns or {}, "sheet": sheet, "decimal": decimal}
    reading = validate(Reading, settings | {"documents": documents and str(documents)}, source)
    return with_excerpts(read_source(str(source), reading), None, max_context_chars)


def read_source(source: str, reading: Reading) -> list[Problem]:
    """With their reports whole."""
    name = "-".join(filter(None, [Path(source).stem, reading.subset, reading.split, reading.sheet]))
    answer_column = reading.columns.get("answer", "")
    problems: list[tuple[str, Problem]] = []
    first_use: dict[str, str] = {}
    for number, record in enumerate(load_records(source, reading), start=1):
        for problem in _read_record(record, f"{name}-{number}", answer_column):
            if problem.id in first_use:
                raise UserError(
                    f"{record.where}: the id '{problem.id}' is already used at {first_use[problem.id]}. "
                    "Give each problem its own id, or remove the ids."
                )
            check_step_count(problem.reference.steps, record.where)
            first_use[problem.id] = record.where
            problems.append((record.where, problem))
    if not problems:
        raise UserError(f"{source}: no problems found. Give it rows that hold a `question` and an `answer`.")
    return with_reports(problems, source, reading)


def _read_record(record: Record, default_id: str, answer_column: str | None) -> Iterator[Problem]:
    keys = record.fields.keys()
    if keys >= {"pre_text", "table", "annotation"}:
        yield from read_convfinqa(record, default_id)
    elif keys >= {"questions", "programs"} and "question" not in keys:
        yield from read_convfinqa_pot(record, default_id)
    elif "options" in keys and isinstance(record.fields.get("answer_idx"), str):
        yield read_medqa(record, default_id)
    elif is_pubmedqa(record.fields):
        yield from read_pubmedqa(record)
    elif keys >= {"pre_text", "table"}:
        yield read_finqa(record, default_id)
    elif keys >= {"paragraphs", "questions"}:
        yield from read_tatqa(record, default_id)
    elif keys >= {"paragraphs", "question_decomposition"}:
        yield read_musique(record, default_id)
    elif keys >= {"context", "supporting_facts"}:
        yield read_hotpotqa(record, default_id)
    else:
        yield unpack_solution(
            problem_from_row(record.fields, record.where, default_id=default_id, answer_column=answer_column)
        )
