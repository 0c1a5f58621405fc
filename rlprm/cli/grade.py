"""`rlprm grade`: marks responses against their gold answers."""

import json
import math
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from rlprm.cli.common import Encoding
from rlprm.errors import UserError
from rlprm.files.records import Record, read_records
from rlprm.types import Answer


def grade(
    file: Annotated[
        Path, typer.Argument(help="JSON Lines with `answer` (gold), `response`, and optional `question` and `options`.")
    ],
    encoding: Encoding = "utf-8",
) -> None:
    """Check responses against gold answers, and print the rows with `correct` added."""
    from rlprm.tasks import answers

    records = read_records(file, encoding)
    rows = [(record, _response(record), _gold(record), _options(record), _question(record)) for record in records]
    for record, response, gold, options, question in rows:
        result = answers.grade(response, gold, options, question=question)
        if result.timed_out:
            print(f"{record.where}: the comparison reached its deadline and counts as wrong.", file=sys.stderr)
        print(json.dumps(record.fields | {"correct": result.correct}))


def _response(record: Record) -> str:
    response = _required(record, "response", "the model's text")
    if not isinstance(response, str) and not _is_number(response):
        raise _unusable(record, "response", 'a string, or "" for no response')
    return str(response)


def _gold(record: Record) -> Answer:
    gold = _required(record, "answer", "the gold answer")
    spans = gold if isinstance(gold, list) else [gold]
    if not spans or not all(map(_is_filled, spans)):
        raise _unusable(record, "answer", "a non-empty string, a number or a list of these")
    return tuple(map(str, spans))


def _options(record: Record) -> dict[str, str] | None:
    options = record.fields.get("options")
    if options is None:
        return None
    if not isinstance(options, dict) or not all(map(_is_filled, options.values())):
        raise _unusable(record, "options", 'an object from letter to text, such as {"A": "cash", "B": "debt"}')
    return {letter: str(text) for letter, text in options.items()}


def _question(record: Record) -> str:
    question = record.fields.get("question")
    if not isinstance(question, str | None):
        raise _unusable(record, "question", "a string, or leave it out")
    return question or ""


def _required(record: Record, key: str, meaning: str) -> Any:
    if key not in record.fields:
        present = ", ".join(record.fields) or "no keys"
        raise UserError(f"{record.where}: '{key}' is missing (the row has {present}). Put {meaning} under '{key}'.")
    return record.fields[key]


def _unusable(record: Record, key: str, remedy: str) -> UserError:
    return UserError(f"{record.where}: '{key}' is {json.dumps(record.fields[key])[:40]}. Write {remedy}.")


def _is_number(value: object) -> bool:
    return type(value) is int or (isinstance(value, float) and math.isfinite(value))


def _is_filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else _is_number(value)
